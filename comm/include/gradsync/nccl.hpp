// Starting an NCCL group. To start one from MPI, see <gradsync/mpi.hpp>.
#pragma once

#include <chrono>

#include <gradsync/config.hpp>
#include <gradsync/process_group.hpp>
#include <gradsync/store.hpp>

struct ncclComm;  // NOLINT(readability-identifier-naming): `ncclComm_t` points to this

namespace gradsync {

/// The options of an NCCL group. Those from `min_ctas` on must be the same on all ranks, and also apply to the group's
/// Reducers and to groups that are split from it.
struct NcclOptions {
  int device = -1;  ///< This rank's CUDA device, which must be given.
  /// The limit of each wait: the rendezvous, each operation from when it is next in line, and shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  Diagnostics diagnostics{};  ///< Controls logging, extra checks and flight records.

  int min_ctas = 0;  ///< The fewest thread blocks that NCCL may use for a collective, up to 64. 0 lets NCCL choose.
  int max_ctas = 0;  ///< The most thread blocks that NCCL may use for a collective, up to 64. 0 lets NCCL choose.
  /// The most blocks of 256 threads that gradsync's own kernels may use to pack, cast and sum. 0 means four for each
  /// streaming multiprocessor. The grid of the norm's kernel is fixed.
  int max_kernel_blocks = 0;
  /// Allocates a Reducer's arena with `ncclMemAlloc` and registers it as a symmetric window, if NCCL is 2.29.7 or
  /// later, all ranks are on one host, and the gradients are f32 or bf16 and are neither sharded nor packed.
  bool register_memory = true;
  /// A launch that may have to connect normally runs on a helper thread, so that the caller can time out. If this is
  /// true it runs on the caller's thread, where NCCL before 2.22 can block past the timeout if a rank is lost.
  bool blocking_launches = false;
  /// Compares each of the caller's own operations across the ranks before it runs, and confirms afterwards that no rank
  /// aborted it. This takes two small collectives and no wait on the host. It is off only if all ranks turn it off; a
  /// mismatched or aborted operation may then appear to succeed with wrong data.
  bool compare_collectives = true;
};

// Both functions are collective and blocking. They throw `UsageError` if the build or the machine lacks NCCL or the
// device does not exist, and `GroupError` if the rendezvous fails.

/// Starts this process as `rank` of world size `size`. `store` serves for the rendezvous and then as the side channel.
GRADSYNC_API ProcessGroup make_nccl_group(const Store& store, int rank, int size, const NcclOptions& options);

/// Creates a group by splitting a new communicator from `communicator`, which must be idle and on `options.device`.
/// gradsync never aborts or destroys `communicator`, and does not use it after this call. The group has no side
/// channel, so each rank learns of a failure by its own timeout, and cannot name the culprit.
///
/// Only the NCCL that made `communicator` can use it. So this throws `UsageError` if the process has two copies of
/// NCCL, or none but one that gradsync has loaded itself.
GRADSYNC_API ProcessGroup make_nccl_group_from(ncclComm* communicator, const NcclOptions& options);

}  // namespace gradsync
