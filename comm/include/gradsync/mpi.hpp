// Starting a group from an MPI communicator. The caller initialises and finalises MPI, and keeps its communicator.
#pragma once

#include <gradsync/config.hpp>

#if !GRADSYNC_HAS_MPI
#error \
    "This gradsync was built without MPI. Start NCCL from a store (<gradsync/nccl.hpp>), or build with -Dmpi=enabled."
#endif

#include <mpi.h>

#include <chrono>
#include <optional>

#include <gradsync/nccl.hpp>
#include <gradsync/process_group.hpp>

namespace gradsync {

struct MpiOptions {
  /// This rank's CUDA device, if gradients lie on one. They then travel through pinned host memory.
  std::optional<int> device{};
  /// The limit of each wait: start-up, an operation from when it is next in line, and shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  Diagnostics diagnostics{};
};

// Both factories are collective and blocking. They throw `UsageError` if MPI is not running or belongs to the parent of
// a forked process, the build lacks what was asked for or there is no such device. They also do if MPI's world has one
// rank although a launcher's variables say that there are more, unless the communicator is `MPI_COMM_SELF`.
//
// They throw `GroupError` if start-up fails. After a timeout they can be called again, and until that has succeeded the
// communicator must not be used for other collectives.

/// A group that communicates through shared memory and MPI. It needs `MPI_THREAD_MULTIPLE`.
GRADSYNC_API ProcessGroup make_mpi_group(MPI_Comm communicator, const MpiOptions& options = {});

/// A group that communicates through NCCL. With `MPI_THREAD_MULTIPLE`, MPI is its side channel. With any lower level,
/// MPI is used only during this call and on this thread; each rank then learns of a failure by its own timeout, and
/// without a culprit.
GRADSYNC_API ProcessGroup make_nccl_group(MPI_Comm communicator, const NcclOptions& options);

}  // namespace gradsync
