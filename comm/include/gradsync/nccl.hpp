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
