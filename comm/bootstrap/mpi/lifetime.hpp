#pragma once

#include <chrono>

namespace gradsync::detail::mpi {

/// Initialises MPI, unless that has been done. Throws `TimeoutError` if a rank has not come within `timeout`, or within
/// 10 s if that is longer; another call then waits for the same MPI_Init. Throws `UsageError` in a forked child.
///
/// If this call has initialised MPI, MPI is finalised when the process exits with status 0. That waits for the other
/// ranks however long they work, with a warning now and then. If a group has failed, it waits for the longest timeout
/// that was given here, and then exits with status 1. With any other status, the launcher ends the other ranks.
void start(std::chrono::milliseconds timeout);

}  // namespace gradsync::detail::mpi
