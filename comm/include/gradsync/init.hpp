// Starting a group with one call, under any launcher.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include <gradsync/config.hpp>
#include <gradsync/nccl.hpp>
#include <gradsync/process_group.hpp>
#include <gradsync/store.hpp>

namespace gradsync {

/// What the launcher's variables say about this process.
struct Launch {
  /// "mpi" for the launcher of the MPI that gradsync was built with. The others are "gradsync run", "torchrun",
  /// "slurm", "another mpi", "variables" and, if no launcher started this process, "none".
  std::string launcher = "none";
  int rank = 0;                     ///< This process's rank.
  int size = 1;                     ///< The world size, or `rank` + 1 if the launcher tells it only to MPI.
  std::optional<int> local_rank{};  ///< This process's rank within its host, if the launcher says.
  std::optional<int> local_size{};  ///< The number of ranks on this host, if the launcher says.
};

/// Reads the launcher's variables, and starts nothing. Throws `UsageError` if they are malformed or incomplete.
GRADSYNC_API Launch launch();

/// Returns this rank's GPU, or the host if the process sees no GPU. The GPU is the local rank modulo the number of
/// visible GPUs, so it is right both where a rank sees all of its host's and where it sees only its own.
GRADSYNC_API Device local_device();

/// The options of `init`.
struct InitOptions {
  /// Where this rank's gradients lie. A CUDA device, such as `local_device()`, gives an NCCL group, and the host gives
  /// a group for host memory. All ranks must choose the same kind.
  Device device{};
  /// The limit of each wait: the rendezvous, each operation from when it is next in line, and the group's shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  Diagnostics diagnostics{};  ///< Controls logging, extra checks and flight records.

  /// This rank and the world size, for ranks that no launcher numbers, such as threads. Give both or neither.
  std::optional<int> rank{};
  std::optional<int> size{};
  /// Serves for the rendezvous instead of the store that the launcher's variables name. It is used only during `init`.
  Store store{};

  /// Tunes an NCCL group. Its `device`, `timeout` and `diagnostics` are ignored in favour of those above.
  NcclOptions nccl{};
};

/// Returns a group of all ranks that the launcher started. It is collective and blocking, and may be called again for
/// another group. A process that no launcher started is a group of one.
///
/// Under the launcher of the MPI that gradsync was built with, the ranks meet through MPI. If the program has not
/// initialised MPI, this call does, and MPI is finalised when the process exits with status 0. Under any other launcher
/// they meet through a store and open TCP connections to each other, and host memory travels over UCX.
///
/// Throws `UsageError` if the variables are incomplete, if this process would run alone although they show other ranks,
/// or if the build lacks what is needed. Throws `GroupError` if the rendezvous fails.
GRADSYNC_API ProcessGroup init(const InitOptions& options = {});

}  // namespace gradsync
