#pragma once

#include <mpi.h>

#include <memory>

#include "comm/bootstrap/mpi/rendezvous.hpp"
#include "comm/health/side_channel.hpp"

namespace gradsync::detail::mpi {

/// Collective, after a `rendezvous`. A side channel between the ranks of `parent`, on a communicator of its own. It
/// needs `MPI_THREAD_MULTIPLE`, and falls silent by itself at `MPI_Finalize`. What it has sent is delivered even if it
/// is destroyed at once.
std::unique_ptr<SideChannel> make_side_channel(MPI_Comm parent, const Wait& wait);

}  // namespace gradsync::detail::mpi
