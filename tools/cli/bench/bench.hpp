#pragma once

#include <gradsync/trace.hpp>

#include "tools/cli/bench/options.hpp"
#include "tools/cli/common/rank_program.hpp"

namespace gradsync::cli {

/// `gradsync bench`. `options` must outlive the program. `trace` is empty for the modes that take none.
RankProgram bench_program(const BenchOptions& options, std::shared_ptr<const Trace> trace);

}  // namespace gradsync::cli
