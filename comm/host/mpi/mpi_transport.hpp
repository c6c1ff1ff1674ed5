#pragma once

#include <mpi.h>

#include <string>

#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// Collective over `parent`, which it splits as MPI_Comm_split does. Returns null for a negative colour. Ranks share
/// memory only if MPI says that they can, and their `host_id` is equal too.
std::unique_ptr<Transport> make_mpi_transport(MPI_Comm parent, int color, int key, const std::string& host_id,
                                              const Wait& wait);

}  // namespace gradsync::detail::host
