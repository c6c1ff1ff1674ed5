#pragma once

#include <cstring>
#include <vector>

#include "comm/host/collectives.hpp"
#include "comm/host/shm/placement.hpp"

namespace gradsync::detail::host {

/// Broadcast, allgather and all-to-all among the ranks of one host. If the data is in a shared allocation, each rank
/// copies what it needs straight from the others. Otherwise the data goes through the staging areas, in chunks.
class ShmCollectives {
 public:
  /// `shm` must contain all ranks of the group.
  ShmCollectives(ShmGroup& shm, SharedAllocations& allocations, std::size_t staging_bytes)
      : shm_(shm), placement_(&shm, allocations), half_bytes_(staging_bytes / 2), sources_(shm.size()) {}

  /// `root` is given for a broadcast.
  void run(const Round& round, std::optional<int> root, std::uint64_t tag, const Wait& wait) {
    const std::size_t self = shm_.self();
    // An input that is a block of the output lies elsewhere on each rank, but the output does not.
    const bool in_output =
        round.read.number == 0 || (!root && round.read.number == 1 && round.read.first == round.written.at(self));
    const Blocks& source = in_output ? round.written : round.read;
    const Buffer extent{source.first, ((source.number - 1) * source.stride_bytes) + round.block_bytes(), DType::u8};
    const bool shared = placement_.ranks_agree(tag, {&extent, 1}, wait);
    if (shared && round.count > 0) {
      for (std::size_t local_rank = 0; local_rank < shm_.size(); ++local_rank) {
        const std::size_t block = (in_output ? local_rank : self) % source.number;
        sources_[local_rank] = placement_.peer_address(0, {source.at(block)}, local_rank);
      }
      copy_out(round, root, 0, round.block_bytes());
      shm_.barrier(wait);
    } else {
      run_chunked(round, root, wait);
    }
    placement_.release();
  }

 private:
  void run_chunked(const Round& round, std::optional<int> root, const Wait& wait) {
    const std::size_t self = shm_.self();
    const std::size_t slots = std::max<std::size_t>(round.read.number, 1);
    const std::size_t slot_bytes = half_bytes_ / slots;
    for (std::size_t offset = 0; offset < round.block_bytes(); offset += slot_bytes) {
      const std::size_t size_bytes = std::min(slot_bytes, round.block_bytes() - offset);
      const std::size_t half = (offset / slot_bytes) % 2 * half_bytes_;
      for (std::size_t slot = 0; slot < round.read.number; ++slot) {
        if (slots > 1 && slot == self) continue;
        std::memcpy(shm_.staging_area(self) + half + (slot * slot_bytes), round.read.at(slot) + offset, size_bytes);
      }
      shm_.barrier(wait);
      for (std::size_t local_rank = 0; local_rank < shm_.size(); ++local_rank) {
        sources_[local_rank] = shm_.staging_area(local_rank) + half + (self % slots * slot_bytes);
      }
      if (round.read.number > 0) sources_[self] = round.read.at(self % slots) + offset;
      copy_out(round, root, offset, size_bytes);
    }
  }

  /// Copies `size_bytes` from each rank's entry in `sources_` to that rank's output block, at `offset`.
  void copy_out(const Round& round, std::optional<int> root, std::size_t offset, std::size_t size_bytes) {
    for (std::size_t block = 0; block < round.written.number; ++block) {
      const void* from = sources_[root ? static_cast<std::size_t>(*root) : block];
      if (std::byte* to = round.written.at(block) + offset; to != from) std::memmove(to, from, size_bytes);
    }
  }

  ShmGroup& shm_;
  Placement placement_;
  /// Chunks alternate between the halves of a staging area, so one barrier a chunk keeps writers apart from readers.
  std::size_t half_bytes_;
  std::vector<const void*> sources_;
};

}  // namespace gradsync::detail::host
