#pragma once

#include <mpi.h>

#include <array>
#include <stdexcept>
#include <string_view>

#include "comm/base/reject.hpp"

namespace gradsync::detail::mpi {

inline void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(fmt::format("{}: {}", call, text.data()));
}

inline bool is_complete(MPI_Request& request, MPI_Status* status = MPI_STATUS_IGNORE) {
  int finished = 0;
  check(MPI_Test(&request, &finished, status), "MPI_Test");
  return finished != 0;
}

/// Whether this process was forked after MPI_Init. Its MPI is then the parent's, and must be left alone.
bool is_inherited();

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
  reject("{}: MPI runs with {}, but the worker thread needs MPI_THREAD_MULTIPLE; ask for it with MPI_Init_thread", call,
         kNames.at(static_cast<std::size_t>(level)));
}

struct Place {
  int rank = 0;
  int size = 0;
};

/// Returns the rank and size in the caller's communicator. Throws `UsageError` if a group cannot be made from it, or if
/// the launcher started other ranks that MPI does not know of.
Place place_in(MPI_Comm communicator, std::string_view call);

}  // namespace gradsync::detail::mpi
