#pragma once

#include <gradsync/mpi.hpp>

#include "comm/host/tuning.hpp"

namespace gradsync::detail::host {

/// `make_mpi_group` with the sizes that tests shrink.
ProcessGroup make_group(MPI_Comm communicator, const MpiOptions& options, const Tuning& tuning);

}  // namespace gradsync::detail::host
