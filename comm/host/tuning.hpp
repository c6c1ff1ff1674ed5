#pragma once

#include <mpi.h>

#include <cstddef>
#include <string>

#include <gradsync/mpi.hpp>

namespace gradsync::detail::mpi {

/// The sizes of the pieces that data moves in, equal on all ranks. Tests shrink them to reach every path with little
/// data.
struct Tuning {
  /// A rank's staging area in shared memory. It stays in cache between being written and being read.
  std::size_t stage_bytes = std::size_t{512} << 10;
  /// What one round of messages carries, enough to hide the latency of a network.
  std::size_t round_bytes = std::size_t{2} << 20;
  /// Ranks share memory only if MPI says that they can and this is equal too.
  std::string host_id{};
};

ProcessGroup make_group(MPI_Comm communicator, const MpiOptions& options, const Tuning& tuning);

}  // namespace gradsync::detail::mpi
