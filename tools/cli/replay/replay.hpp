#pragma once

#include <gradsync/process_group.hpp>
#include <gradsync/trace.hpp>

#include "tools/cli/common/rank_program.hpp"
#include "tools/cli/replay/options.hpp"

namespace gradsync::cli {

/// `gradsync replay`: plays a trace through a Reducer on every rank and checks each result. Rank 0 prints the summary.
/// `options` must outlive the program.
RankProgram replay_program(const ReplayOptions& options, std::shared_ptr<const Trace> trace);

}  // namespace gradsync::cli
