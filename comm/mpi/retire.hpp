#pragma once

#include <mpi.h>

namespace gradsync::detail::mpi {

/// Frees `communicator` at some later call, once all its ranks have retired it. It does not block.
///
/// Open MPI gives a freed communicator's number to a new one, which then receives any message that was on its way to
/// the old, and may crash over it. So a rank that has sent something which may not have been received must not call
/// this, and then no rank frees the communicator.
void retire(MPI_Comm communicator) noexcept;

}  // namespace gradsync::detail::mpi
