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

#include <gradsync/mpi_check.h>
#include <gradsync/nccl.hpp>
#include <gradsync/process_group.hpp>

namespace gradsync {

/// The options of `make_mpi_group`.
struct MpiOptions {
  /// This rank's CUDA device, if the gradients lie on one. They then travel through pinned host memory.
  std::optional<int> device{};
  /// The limit of each wait: the rendezvous, each operation from when it is next in line, and shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  Diagnostics diagnostics{};  ///< Controls logging, extra checks and flight records.
};

// Both functions are collective and blocking. They throw `UsageError` if MPI is not running or belongs to the parent of
// a forked process, if the build lacks the backend, or if the device does not exist. They also throw it if MPI's world
// size is 1 although a launcher's variables show more ranks, unless the communicator is `MPI_COMM_SELF`.
//
// They throw `GroupError` if the rendezvous fails. After a timeout they can be called again; until that has succeeded,
// the communicator must not be used for other collectives.

/// Creates a group that communicates through shared memory and MPI. It needs `MPI_THREAD_MULTIPLE`.
GRADSYNC_API ProcessGroup make_mpi_group(MPI_Comm communicator, const MpiOptions& options = {});

/// Creates a group that communicates through NCCL. With `MPI_THREAD_MULTIPLE`, MPI serves as its side channel. At a
/// lower thread level, MPI is used only during this call and on this thread; each rank then learns of a failure by its
/// own timeout, and cannot name the culprit.
GRADSYNC_API ProcessGroup make_nccl_group(MPI_Comm communicator, const NcclOptions& options);

}  // namespace gradsync
