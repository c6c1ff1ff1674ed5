#pragma once

#include <gradsync/mpi.hpp>

#include "comm/nccl/tuning.hpp"

namespace gradsync::detail::nccl {

ProcessGroup make_group(MPI_Comm communicator, const NcclOptions& options, const Tuning& tuning);

}  // namespace gradsync::detail::nccl
