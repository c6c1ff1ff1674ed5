// Assigns the ranks on this machine to simulated hosts. It only sets NCCL_HOSTID, and does not model a network.
#pragma once

#include <optional>

namespace gradsync::sim {

/// The rank that the `gradsync` command, mpirun or torchrun gave this process, if one of them started it.
std::optional<int> launched_rank();

/// With GRADSYNC_SIM_RANKS_PER_HOST=N, sets NCCL_HOSTID so that each N launched ranks are on a host of their own.
void set_host_id();

}  // namespace gradsync::sim
