#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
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
  /// How much of this rank's own part lies at its address.
  [[nodiscard]] std::size_t part_bytes() const { return moved_.empty() ? part_bytes_ : moved_.size(); }
  [[nodiscard]] std::byte* part(std::size_t local_rank) const {
    return !moved_.empty() && local_rank == moved_rank_ ? moved_.data() : base_ + (local_rank * part_bytes_);
  }

  /// Maps this rank's own part in place of the private pages of `pages`. Throws `std::system_error`.
  void move_part(std::size_t local_rank, std::span<std::byte> pages);
  /// Puts private zeros there again, which no other rank can reach.
  void give_back_address() noexcept;

 private:
  SharedMemory() = default;

  std::uint64_t id_ = 0;
  std::byte* base_ = nullptr;
  std::size_t part_bytes_ = 0;
  std::size_t parts_ = 0;
  std::optional<ForkGuard> fork_guard_;
  std::span<std::byte> moved_;
  std::size_t moved_rank_ = 0;
  std::optional<ForkGuard> moved_guard_;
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
