// Starting an NCCL group. To start one from MPI, see <gradsync/mpi.hpp>.
#pragma once

#include <chrono>

#include <gradsync/config.hpp>
#include <gradsync/process_group.hpp>
#include <gradsync/store.hpp>

struct ncclComm;  // NOLINT(readability-identifier-naming): `ncclComm_t` points to this

namespace gradsync {

struct NcclOptions {
  /// This rank's CUDA device. It must be given.
  int device = -1;
  /// The limit of each wait: start-up, an operation from when it is next in line, and shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  Diagnostics diagnostics{};

  // These are the same on all ranks, and pass on to the group's Reducers and splits.

  /// The least and the most blocks that NCCL may take for a collective, up to 64. 0 leaves it to NCCL.
  int min_ctas = 0;
  int max_ctas = 0;
  /// The most blocks of 256 threads that gradsync's own copying and summing may take. 0 is four for each processor.
  int max_kernel_blocks = 0;
  /// Takes a Reducer's arena from `ncclMemAlloc` and registers it as a symmetric window, if NCCL is 2.29.7 or later,
  /// the ranks are on one host and the gradients are f32 or bf16 and are not packed.
  bool register_memory = true;
  /// A launch that may have to connect is made on a thread that can be left behind. This makes it on the caller's too,
  /// where NCCL before 2.22 can outlast the timeout if a rank is lost.
  bool blocking_launches = false;
  /// Compares each of the caller's own operations across the ranks before it runs, and confirms afterwards that no rank
  /// aborted it. That takes two small collectives, and no wait on the host. It is off only if all ranks turn it off; a
  /// mismatched or aborted operation may then seem to succeed, with wrong data.
  bool compare_collectives = true;
};

// Both factories are collective and blocking. They throw `UsageError` if the build lacks NCCL or there is no such
// device, and `GroupError` if start-up fails.

/// Starts rank `rank` of `size`, meeting the others through `store`, which then serves as the side channel.
GRADSYNC_API ProcessGroup make_nccl_group(const Store& store, int rank, int size, const NcclOptions& options);

/// Splits a communicator of the group's own off `communicator`, which must be idle and on `options.device`. The
/// caller keeps `communicator`: gradsync never aborts or destroys it, and has no use for it after this call returns.
/// Such a group has no side channel: each rank learns of a failure by its own timeout, and without a culprit.
GRADSYNC_API ProcessGroup make_nccl_group_from(ncclComm* communicator, const NcclOptions& options);

}  // namespace gradsync
