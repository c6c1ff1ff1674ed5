#include "comm/bootstrap/mpi/checks.hpp"

#include <pthread.h>

#include <atomic>

#include "comm/bootstrap/launch_environment.hpp"

namespace gradsync::detail::mpi {
namespace {

std::atomic<bool> initialized_at_fork = false;
std::atomic<bool> mpi_inherited = false;

// Registered when the library is loaded, because a process may fork between MPI_Init and its first group.
[[maybe_unused]] const int fork_handlers_status = pthread_atfork(
    [] {
      int initialized = 0;
      MPI_Initialized(&initialized);
      initialized_at_fork = initialized != 0;
    },
    nullptr, [] { mpi_inherited = initialized_at_fork.load(); });

}  // namespace

bool is_inherited() { return mpi_inherited; }

Place place_in(MPI_Comm communicator, std::string_view call) {
  if (is_inherited()) reject("{}: this process is a forked child, and only its parent can use MPI", call);
  if (!is_running()) reject("{}: MPI is not running; call MPI_Init_thread first", call);
  if (communicator == MPI_COMM_NULL) reject("{}: the communicator is MPI_COMM_NULL", call);
  int is_inter = 0;
  MPI_Comm_test_inter(communicator, &is_inter);
  if (is_inter != 0) reject("{}: an inter-communicator cannot be used", call);
  int world_size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  if (world_size == 1 && communicator != MPI_COMM_SELF) reject_running_alone(call);
  Place place;
  MPI_Comm_rank(communicator, &place.rank);
  MPI_Comm_size(communicator, &place.size);
  return place;
}

}  // namespace gradsync::detail::mpi
