#pragma once

#include <string>
#include <vector>

#include "tools/cli/common/job_options.hpp"

namespace gradsync::cli {

/// Runs this program again as `ranks` local processes, and returns the job's exit status. For MPI, its own launcher
/// starts them; otherwise they start as under `gradsync run`. None of them outlives this process. Their standard output
/// goes to the descriptor `output`. Throws `BadInput` if this process is itself one of several that a launcher
/// started.
int launch_ranks(int ranks, Backend backend, const std::vector<std::string>& arguments, int output = 1);

}  // namespace gradsync::cli
