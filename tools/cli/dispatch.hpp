// Parses the command line and runs the command that it names.
#pragma once

#include <functional>

#include "tools/cli/common/job_options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// Runs the `gradsync` tool, and returns its exit status.
int run(int argc, char** argv);

/// As above, but `run_ranks` replaces launching the ranks or joining them. Tests use it to run ranks as threads.
int run(int argc, char** argv, const std::function<int(const JobOptions&, RankProgram&)>& run_ranks);

}  // namespace gradsync::cli
