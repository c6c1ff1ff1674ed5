// Start-up of one rank: the rendezvous, and the choice of backend and device.
#pragma once

#include "tools/cli/common/job_options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// The local launcher passes `RANK WORLD_SIZE STORE_DIRECTORY` in this variable to ranks that it starts without MPI.
inline constexpr const char* kRankVariable = "GRADSYNC_REPLAY_RANK";

/// Whether a launcher started this process.
bool is_rank();

/// Resolves `wanted` for a host with `host_ranks` ranks. Throws `BadInput` if that backend cannot be used.
Backend choose_backend(Backend wanted, int host_ranks);

/// Joins the process group, runs `program` and returns the exit status.
int run_as_rank(const JobOptions& options, const RankProgram& program);

}  // namespace gradsync::cli
