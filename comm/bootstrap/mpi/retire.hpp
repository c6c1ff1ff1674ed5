// Frees the library's own MPI communicators safely, without blocking.
//
// Open MPI reuses a freed communicator's id, so a message still in flight would reach the new communicator and may
// crash it. So each rank *retires* the communicator instead: it starts an MPI_Iallreduce of its message counts, and
// frees the communicator once the sums show that no message is in flight. Later calls of `retire` poll the earlier
// ones, and MPI_Finalize begins by finishing them all.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <memory>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::mpi {

class Mailbox;

struct Retirement {
  /// How long MPI_Finalize waits for the other ranks to retire the communicator.
  Clock::duration finalize_timeout = kGrace;
  /// The number of messages that this rank has sent, minus the number that it has received.
  std::int64_t balance = 0;
  /// A side channel's mailbox, which keeps receiving until it is drained. All ranks must pass one, or none may.
  std::shared_ptr<Mailbox> mailbox{};
  /// True if an abandoned call may still use the communicator. No rank frees it then.
  bool in_use = false;
  /// True if a rank may be dead, which can make a collective crash. The allreduce is then put off until MPI_Finalize,
  /// which waits for it for at most `kGrace`.
  bool failed = false;
};

/// Every rank of `communicator` should call this. It does not block.
void retire(MPI_Comm communicator, Retirement retirement = {}) noexcept;

/// Makes MPI_Finalize finish all retirements, after running the action of any `BeforeFinalize` made from now on.
void finish_retirements_at_finalize();

}  // namespace gradsync::detail::mpi
