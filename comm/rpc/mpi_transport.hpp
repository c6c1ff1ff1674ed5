#pragma once

#include <mpi.h>

#include <memory>

#include "comm/rpc/transport.hpp"

namespace gradsync::detail::remote {

/// The transport owns `communicator`, of `size` ranks. When MPI_Finalize begins, it calls `before_finalize` and closes.
std::unique_ptr<Transport> make_mpi_transport(MPI_Comm communicator, int size, std::function<void()> before_finalize);

}  // namespace gradsync::detail::remote
