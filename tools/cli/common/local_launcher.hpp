#pragma once

#include <string>
#include <vector>

#include "tools/cli/common/job_options.hpp"

namespace gradsync::cli {

/// Runs this program again as `ranks` local processes, and returns the job's exit status. For MPI, mpirun starts them;
/// for NCCL they are forked, and rendezvous through a temporary directory. None of them outlives this process. Their
/// standard output goes to the descriptor `output`. Throws `UsageError` if this process is itself one of several that a
/// launcher started.
int launch_ranks(int ranks, Backend backend, const std::vector<std::string>& arguments, int output = 1);

}  // namespace gradsync::cli
