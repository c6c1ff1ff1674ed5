#include "comm/mpi/retire.hpp"

#include <list>
#include <mutex>

namespace gradsync::detail::mpi {

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests are completed by a later call's MPI_Test
void retire(MPI_Comm communicator) noexcept {
  struct Retired {
    MPI_Comm communicator;
    MPI_Request everywhere = MPI_REQUEST_NULL;
  };
  // One for the process, as MPI itself is. Never destroyed, because a group may be a static too.
  static std::mutex mutex;
  static auto* const waiting = new std::list<Retired>;  // NOLINT(bugprone-unhandled-exception-at-new)

  const std::lock_guard lock(mutex);
  if (Retired own{communicator}; MPI_Ibarrier(communicator, &own.everywhere) == MPI_SUCCESS) waiting->push_back(own);
  waiting->remove_if([](Retired& retired) {
    int finished = 0;
    MPI_Test(&retired.everywhere, &finished, MPI_STATUS_IGNORE);
    if (finished != 0) MPI_Comm_free(&retired.communicator);
    return finished != 0;
  });
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

}  // namespace gradsync::detail::mpi
