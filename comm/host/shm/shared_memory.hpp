#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>
#include <vector>

#include "comm/base/buffer.hpp"
#include "comm/host/shm/fork_guard.hpp"
#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// One zeroed part for each rank of a host, mapped by all of them. It has no name by the time it has any pages, so
/// the system reclaims it however the processes end. Forked children do not share it.
class SharedMemory {
 public:
  /// Whether a rank's own part is for the library or is handed to the caller.
  enum class Use : std::uint8_t { library, caller };

  /// Collective over the whole group. If any rank fails, all get null and the cause in `error`.
  static std::shared_ptr<SharedMemory> map(Transport& transport, std::size_t part_bytes, Use use, const Wait& wait,
                                           std::error_code& error);
  ~SharedMemory();

  /// The id is the same on all ranks, and different for each call of `map`.
  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] std::size_t part_bytes() const { return part_bytes_; }
  [[nodiscard]] std::byte* part(std::size_t local_rank) const { return base_ + (local_rank * part_bytes_); }

 private:
  SharedMemory() = default;

  std::uint64_t id_ = 0;
  std::byte* base_ = nullptr;
  std::size_t part_bytes_ = 0;
  std::size_t parts_ = 0;
  std::optional<ForkGuard> fork_guard_;
};

/// The live allocations of a group, so that a buffer can be recognised as lying in one.
class SharedAllocations {
 public:
  void add(const std::shared_ptr<SharedMemory>& memory);
  /// Returns the allocation whose part for `local_rank` contains all of `buffer`, or null.
  std::shared_ptr<SharedMemory> find(const Buffer& buffer, std::size_t local_rank);

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<SharedMemory>> allocations_;
};

}  // namespace gradsync::detail::host
