#pragma once

#include <mpi.h>

#include <memory>

#include "comm/bootstrap/mpi/rendezvous.hpp"
#include "comm/health/side_channel.hpp"

namespace gradsync::detail::mpi {

/// Makes a side channel on a new communicator with the ranks of `parent`. All of them call this, after a `rendezvous`.
/// The channel needs `MPI_THREAD_MULTIPLE`, and closes itself at `MPI_Finalize`. Messages that it has sent are
/// delivered even if it is destroyed at once.
std::unique_ptr<SideChannel> make_side_channel(MPI_Comm parent, const Wait& wait);

}  // namespace gradsync::detail::mpi
