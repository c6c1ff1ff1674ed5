// Start-up of one rank: the choice of backend and device, which `init` then follows.
#pragma once

#include "tools/cli/common/job_options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// Whether a launcher started this process as a rank. An interactive Slurm shell or a container may be a world of one
/// only by its variables, so there a command that asks for more `ranks` starts its own.
bool is_rank(std::optional<int> ranks);

/// Resolves `wanted` for `ranks` local ranks that this process is about to start. Throws `BadInput` if that backend
/// cannot be used.
Backend choose_backend(Backend wanted, int ranks);

/// Joins the process group, runs `program` and returns the exit status.
int run_as_rank(const JobOptions& options, const RankProgram& program);

}  // namespace gradsync::cli
