// Detects a job that was started by the wrong launcher. If MPI's own launcher did not start a process, MPI_Init gives
// it a world size of 1, and it would silently train alone. Everything here is inline, so that the command and the
// Python package can check before they start MPI.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include <gradsync/error.hpp>

namespace gradsync::detail {

/// Returns 0 if the variable is unset or is not a number.
inline long number_in_environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? 0 : std::strtol(value, nullptr, 10);
}

/// Whether this is a command in the interactive shell of `srun --pty`, which has a task's variables but is no rank.
/// Such a shell gives each command a process group. The tasks of an srun in it inherit SLURM_PTY_PORT, but not the
/// terminal. `timeout` in a task's script makes a process group too, but does not put it in the foreground, so where
/// there are other tasks only the foreground counts.
inline bool in_slurm_shell() {
  if (std::getenv("SLURM_PTY_PORT") == nullptr || getpgrp() == getsid(0)) return false;
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC);
  if (terminal < 0) return false;
  const bool in_foreground = tcgetpgrp(terminal) == getpgrp();
  close(terminal);
  return in_foreground || number_in_environment("SLURM_STEP_NUM_TASKS") <= 1;
}

/// Returns text such as "WORLD_SIZE is 2" if a launcher has started this process as one of several.
inline std::optional<std::string> evidence_of_other_ranks() {
  const auto first_above = [](long most, std::initializer_list<const char*> names) -> std::optional<std::string> {
    for (const char* name : names) {
      if (const long value = number_in_environment(name); value > most) return name + (" is " + std::to_string(value));
    }
    return std::nullopt;
  };
  if (in_slurm_shell())
    return first_above(1, {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"});
  // SLURM_NTASKS is ignored because a batch script has it too, and RANK because other programs use that name.
  const auto size = first_above(1, {"WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE",
                                    "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"});
  return size ? size : first_above(0, {"SLURM_PROCID", "PMIX_RANK", "PMI_RANK", "PMI_ID"});
}

/// Predicts, before MPI_Init, whether the world size is certain to be 1.
inline bool mpi_world_will_be_one() {
  if (const long size = number_in_environment("OMPI_COMM_WORLD_SIZE"); size > 0) return size == 1;
  return std::getenv("PMIX_RANK") == nullptr && std::getenv("PMI_RANK") == nullptr && std::getenv("PMI_ID") == nullptr;
}

/// Call this if MPI's world size is 1. Throws `UsageError` if there is evidence that other ranks were started.
inline void reject_running_alone(std::string_view call,
                                 const std::optional<std::string>& evidence = evidence_of_other_ranks()) {
  if (!evidence) return;
  throw UsageError(std::string(call) + (call.empty() ? "" : ": ") + *evidence +
                   ", but MPI's world has one rank, so each process would run alone. Start the ranks with the mpirun "
                   "of the MPI that gradsync was built with");
}

}  // namespace gradsync::detail
