// The rendezvous on the caller's MPI communicator, which can time out and be retried.
//
// MPI cannot cancel a collective. So the ranks wait for each other in rounds of MPI_Iallreduce, and a call that times
// out leaves its round attached to the communicator for the next call to finish. A finished round does not prove that
// all ranks are still present, since some may have timed out. So each rank also contributes whether this is the first
// round that it started in this call, and the rendezvous ends with a round that is no rank's first.
#pragma once

#include <mpi.h>

#include <array>
#include <cstddef>
#include <functional>

#include "comm/health/failure.hpp"

namespace gradsync::detail::mpi {

/// The payload is large enough for an `ncclUniqueId`.
using RendezvousPayload = std::array<std::byte, 128>;

/// Returns once all ranks are in this call, with the bitwise or of their payloads. At the deadline it fails start-up,
/// and names the ranks that do not answer a roll call. It uses MPI on this thread only.
RendezvousPayload rendezvous(MPI_Comm communicator, const Wait& wait, const RendezvousPayload& payload = {});

/// Runs blocking collectives on `communicator` through `Wait::run`. If they time out, the next rendezvous on that
/// communicator waits until the abandoned thread has returned from MPI.
[[nodiscard]] bool run_collective(MPI_Comm communicator, const Wait& wait, std::function<void()> call);

/// Fails start-up, which has timed out in a blocking collective. Ranks cannot answer a roll call from inside one, so a
/// rank is named only if all the others have timed out too.
[[noreturn]] void time_out_with_roll_call(MPI_Comm communicator, const Wait& wait);

}  // namespace gradsync::detail::mpi
