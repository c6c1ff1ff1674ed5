#pragma once

#include <mpi.h>

#include <array>
#include <stdexcept>
#include <string_view>

#include "comm/refuse.hpp"

namespace gradsync::detail::mpi {

inline void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(fmt::format("{}: {}", call, text.data()));
}

inline bool is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

inline void require_thread_multiple(std::string_view call) {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level == MPI_THREAD_MULTIPLE) return;
  static constexpr std::array kNames{"MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED", "MPI_THREAD_SERIALIZED"};
  refuse("{}: MPI runs with {}, but the worker thread needs MPI_THREAD_MULTIPLE; ask for it with MPI_Init_thread", call,
         kNames.at(static_cast<std::size_t>(level)));
}

struct Place {
  int rank = 0;
  int size = 0;
};

/// This rank's place in the caller's communicator, which is refused if a group cannot be made from it.
inline Place place_in(MPI_Comm communicator, std::string_view call) {
  if (!is_running()) refuse("{}: MPI is not running; call MPI_Init_thread first", call);
  if (communicator == MPI_COMM_NULL) refuse("{}: the communicator is MPI_COMM_NULL", call);
  int is_inter = 0;
  MPI_Comm_test_inter(communicator, &is_inter);
  if (is_inter != 0) refuse("{}: an inter-communicator cannot be used", call);
  Place place;
  MPI_Comm_rank(communicator, &place.rank);
  MPI_Comm_size(communicator, &place.size);
  return place;
}

}  // namespace gradsync::detail::mpi
