// Which rank this process is, and which pretend host it is on.
#pragma once

#include <optional>

namespace gradsync::sim {

/// The rank that the `gradsync` command, mpirun or torchrun gave this process, if one of them started it.
std::optional<int> launched_rank();

/// With GRADSYNC_SIM_RANKS_PER_HOST=N, sets NCCL_HOSTID so that each N launched ranks are on a host of their own.
void pose_as_host();

}  // namespace gradsync::sim
