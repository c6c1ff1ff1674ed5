#pragma once

#include <gradsync/process_group.hpp>

namespace gradsync::cli {

/// How a job's ranks are spread over hosts and GPUs.
struct Placement {
  /// The number of ranks on this host.
  int host_ranks = 1;
  /// Whether another rank has the same GPU as this one.
  bool shares_gpu = false;
  /// Whether every rank has a GPU that no other has. All ranks get the same answer.
  bool all_have_own_gpu = false;
};

/// Compares the ranks' hosts and GPUs over `group`, a group for host memory. `gpu` is the one that this rank would use,
/// or the host if it has none. This is a collective call.
Placement find_placement(const ProcessGroup& group, Device gpu);

}  // namespace gradsync::cli
