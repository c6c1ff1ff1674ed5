#pragma once

#include <gradsync/process_group.hpp>
#include <gradsync/trace.hpp>

#include "tools/cli/common/rank_program.hpp"
#include "tools/cli/replay/options.hpp"

namespace gradsync::cli {

/// From making the Reducer to rank 0's report. The options must outlive the task.
Task replay_task(const ReplayOptions& options, std::shared_ptr<const Trace> trace);

}  // namespace gradsync::cli
