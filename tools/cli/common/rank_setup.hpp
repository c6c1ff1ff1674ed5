// Being one rank: finding the others, and choosing a backend and a device.
#pragma once

#include "tools/cli/common/job_options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// How a launching `gradsync` tells the ranks that it starts without MPI who they are: `RANK SIZE DIRECTORY`.
inline constexpr const char* kRankVariable = "GRADSYNC_REPLAY_RANK";

/// Whether a launcher started this process.
bool is_rank();

/// The backend that a host with `host_ranks` ranks can use. Throws `BadInput` if that is not the one asked for.
Backend choose_backend(Backend wanted, int host_ranks);

/// Returns the exit status.
int run_as_rank(const JobOptions& options, const Task& task);

}  // namespace gradsync::cli
