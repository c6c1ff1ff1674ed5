#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/base/hash.hpp"
#include "comm/host/shm/shm_group.hpp"

namespace gradsync::detail::host {

/// Finds an operation's buffers in shared allocations, so that the ranks of a host can access each other's directly.
class Placement {
 public:
  Placement(ShmGroup* shm, SharedAllocations& allocations) : shm_(shm), allocations_(allocations) {}

  /// A barrier of the local ranks, if any. Returns whether all have passed the same offsets in the same allocations.
  bool ranks_agree(std::uint64_t tag, std::span<const Buffer> buffers, const Wait& wait, std::size_t zero_ranges = 0) {
    return shm_ != nullptr && shm_->exchange_headers({tag, locate(buffers), zero_ranges}, wait);
  }

  /// If `ranks_agree`, returns the address of `local_rank`'s counterpart of `piece`, a part of buffer `index`.
  [[nodiscard]] std::byte* peer_address(std::size_t index, const Buffer& piece, std::size_t local_rank) const {
    const SharedMemory& allocation = *found_[index];
    return allocation.part(local_rank) + (bytes_of(piece) - allocation.part(shm_->self()));
  }

  /// Drops the references that keep the allocations mapped during the operation.
  void release() { found_.clear(); }

 private:
  std::uint64_t locate(std::span<const Buffer> buffers) {
    found_.clear();
    std::uint64_t placement = 0;
    for (const Buffer& buffer : buffers) {
      const auto& allocation = found_.emplace_back(allocations_.find(buffer));
      if (buffer.count == 0) continue;
      if (!allocation) return 0;
      const auto offset = static_cast<std::uint64_t>(bytes_of(buffer) - allocation->part(shm_->self()));
      placement = mix(placement, allocation->id(), offset, buffer.count);
    }
    return placement | 1U;
  }

  ShmGroup* shm_;
  SharedAllocations& allocations_;
  std::vector<std::shared_ptr<SharedMemory>> found_;
};

}  // namespace gradsync::detail::host
