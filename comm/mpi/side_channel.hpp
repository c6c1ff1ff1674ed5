#pragma once

#include <mpi.h>

#include <memory>

#include "comm/diagnosis/side_channel.hpp"

namespace gradsync::detail::mpi {

/// Collective. A side channel between the ranks of `parent`, on a communicator of its own. It needs
/// `MPI_THREAD_MULTIPLE`, and falls silent by itself at `MPI_Finalize`.
std::unique_ptr<SideChannel> make_side_channel(MPI_Comm parent, const Wait& wait);

/// Fails start-up, which has timed out before the ranks had a communicator of their own, and names those that did not
/// come. For that it has to send empty messages on the caller's communicator.
[[noreturn]] void time_out_with_roll_call(MPI_Comm communicator, const Wait& wait);

}  // namespace gradsync::detail::mpi
