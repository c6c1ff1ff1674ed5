#pragma once

#include <vector>

#include "comm/host/collectives.hpp"
#include "comm/host/shm/placement.hpp"

namespace gradsync::detail::host {

/// Broadcast, allgather and all-to-all among the ranks of one host. If the data is in a shared allocation, each rank
/// copies what it needs straight from the others. Otherwise the data goes through the staging areas, in chunks.
class ShmCollectives {
 public:
  /// `shm` must contain all ranks of the group.
  ShmCollectives(ShmGroup& shm, SharedAllocations& allocations, std::size_t staging_bytes);

  /// `root` is given for a broadcast.
  void run(const Round& round, std::optional<int> root, std::uint64_t tag, const Wait& wait);

 private:
  void run_chunked(const Round& round, std::optional<int> root, const Wait& wait);
  /// Copies `size_bytes` from each rank's entry in `sources_` to that rank's output block, at `offset`.
  void copy_out(const Round& round, std::optional<int> root, std::size_t offset, std::size_t size_bytes);

  ShmGroup& shm_;
  Placement placement_;
  /// Chunks alternate between the halves of a staging area, so one barrier a chunk keeps writers apart from readers.
  std::size_t half_bytes_;
  std::vector<const void*> sources_;
};

}  // namespace gradsync::detail::host
