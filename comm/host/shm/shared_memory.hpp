#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>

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
  /// `local_rank` is this rank's.
  void add(const std::shared_ptr<SharedMemory>& memory, std::size_t local_rank);
  /// Returns the allocation in which this rank's part contains all of `buffer`, or null.
  std::shared_ptr<SharedMemory> find(const Buffer& buffer);

 private:
  std::mutex mutex_;
  /// By the address of this rank's part.
  std::map<std::uintptr_t, std::weak_ptr<SharedMemory>> allocations_;
  /// Released allocations are swept out whenever the map has doubled, which takes constant time for each `add`.
  std::size_t size_after_sweep_ = 0;
};

}  // namespace gradsync::detail::host
