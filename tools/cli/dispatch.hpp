#pragma once

#include <functional>

#include "tools/cli/common/job_options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// The whole command. Returns its exit status.
int run(int argc, char** argv);

/// Likewise, but `run_ranks` takes the place of starting ranks or being one.
int run(int argc, char** argv, const std::function<int(const JobOptions&, Task&)>& run_ranks);

}  // namespace gradsync::cli
