#pragma once

#include <gradsync/trace.hpp>

#include "tools/cli/bench/options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// The options must outlive the task. The trace is empty for a mode that needs none.
Task bench_task(const BenchOptions& options, std::shared_ptr<const Trace> trace);

}  // namespace gradsync::cli
