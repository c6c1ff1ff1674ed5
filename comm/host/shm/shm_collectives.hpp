#pragma once

#include <vector>

#include "comm/host/collectives.hpp"
#include "comm/host/shm/placement.hpp"

namespace gradsync::detail::host {

/// Broadcast, allgather and alltoall among the ranks of one host. Each rank *offers* what the others
/// need, and then takes what it needs. It offers it where it lies if that is in a shared allocation, and else in its
/// stage.
class ShmCollectives {
 public:
  /// `shm` has all ranks.
  ShmCollectives(ShmGroup& shm, SharedAllocations& allocations, std::size_t stage_bytes);

  /// `root` is given for a broadcast.
  void run(const Round& round, std::optional<int> root, std::uint64_t tag, const Wait& wait);

 private:
  void run_chunked(const Round& round, std::optional<int> root, const Wait& wait);
  /// Writes `size_bytes` of each block from `offset` on, given each rank's offer to this one in `sources_`.
  void copy_out(const Round& round, std::optional<int> root, std::size_t offset, std::size_t size_bytes);

  ShmGroup& shm_;
  Placement placement_;
  /// The two halves of a stage are used in turn, so that one barrier a piece keeps a writer away from the readers.
  std::size_t half_bytes_;
  std::vector<const void*> sources_;
};

}  // namespace gradsync::detail::host
