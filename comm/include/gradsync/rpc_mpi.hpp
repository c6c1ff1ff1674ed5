// Starting an agent from an MPI communicator. The caller initialises and finalises MPI, and keeps its communicator.
#pragma once

#include <gradsync/mpi.hpp>
#include <gradsync/rpc.hpp>

#if !GRADSYNC_HAS_RPC
#error "This gradsync was built without RPC. Build it with -Drpc=enabled."
#endif

namespace gradsync::rpc {

/// Creates this process's agent, with a communicator of its own. It is collective and blocking, and needs
/// `MPI_THREAD_MULTIPLE`. Throws `UsageError` for a bad option, and `GroupError` if the rendezvous fails.
GRADSYNC_API Agent make_agent(MPI_Comm communicator, const AgentOptions& options = {});

}  // namespace gradsync::rpc
