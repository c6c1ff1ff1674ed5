// Freeing the library's own communicators.
//
// Open MPI gives a freed communicator's number to a new one, which then receives any message that was on its way to the
// old, and may crash over it. Releasing a group must not wait for the other ranks either. So each rank *retires* the
// communicator, which starts a non-blocking sum of the ranks' counts of messages. The communicator is freed once that
// shows that none is on its way. Later retirements make the progress, and MPI_Finalize begins by finishing them all.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <memory>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::mpi {

class Mailbox;

struct Retirement {
  /// How long MPI_Finalize waits for the other ranks to retire the communicator.
  Clock::duration patience = kGrace;
  /// Messages sent, less messages received.
  std::int64_t balance = 0;
  /// If one rank has a mailbox, all have. It goes on receiving until it has all that was sent to it.
  std::shared_ptr<Mailbox> mailbox{};
  /// Something may still use the communicator, so no rank frees it.
  bool in_use = false;
  /// A rank may be dead, and a collective with it can be fatal. So nothing is sent before MPI_Finalize, which then
  /// waits for no longer than `kGrace`.
  bool failed = false;
};

/// It does not block. Every rank of `communicator` should call it.
void retire(MPI_Comm communicator, Retirement retirement = {}) noexcept;

/// Makes MPI_Finalize finish the retirements, after the notices that are asked for from now on.
void finish_retirements_at_finalize();

}  // namespace gradsync::detail::mpi
