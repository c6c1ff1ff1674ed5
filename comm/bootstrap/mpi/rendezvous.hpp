// Start-up on the caller's communicator, made so that it can time out and be tried again.
//
// MPI cannot take back a collective. So the ranks first wait for each other in non-blocking *rounds*, and a call that
// times out leaves its round with the communicator, for the next call to finish. A finished round does not show that
// all ranks are present, since some may have left. So in each round a rank also says whether it started the round
// before in this same call, and the rendezvous ends with the first round in which all say so.
#pragma once

#include <mpi.h>

#include <array>
#include <cstddef>
#include <functional>

#include "comm/health/failure.hpp"

namespace gradsync::detail::mpi {

/// It has room for an `ncclUniqueId`.
using RendezvousPayload = std::array<std::byte, 128>;

/// Returns once all ranks are in this call, with the bitwise or of their payloads. At the deadline it fails start-up,
/// and names the ranks that do not answer a roll call. It uses MPI on this thread only.
RendezvousPayload rendezvous(MPI_Comm communicator, const Wait& wait, const RendezvousPayload& payload = {});

/// `Wait::run` for blocking collectives on `communicator`. If the thread is left behind, the next rendezvous on that
/// communicator waits for it.
[[nodiscard]] bool run_collective(MPI_Comm communicator, const Wait& wait, std::function<void()> call);

/// Fails start-up, which has timed out in a blocking collective. Ranks cannot answer a roll call from inside one, so a
/// rank is named only if all the others have timed out too.
[[noreturn]] void time_out_with_roll_call(MPI_Comm communicator, const Wait& wait);

}  // namespace gradsync::detail::mpi
