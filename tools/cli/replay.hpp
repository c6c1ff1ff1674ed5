#pragma once

#include <gradsync/process_group.hpp>
#include <gradsync/trace.hpp>

#include "tools/cli/options.hpp"

namespace gradsync::cli {

/// Throws `BadInput` if the replay cannot be done here: `host_ranks` ranks' gradients would not fit in this machine's
/// memory, or the dump folder cannot be made.
void check_resources(const ReplayOptions& options, const Trace& trace, int host_ranks);

/// One rank's replay, from making the Reducer to rank 0's report. Returns whether all results were right on all
/// ranks. If it throws, it has failed the group.
bool replay(const ReplayOptions& options, const Trace& trace, const ProcessGroup& group);

}  // namespace gradsync::cli
