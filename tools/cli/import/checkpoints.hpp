#pragma once

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// Removes the hooks that belong to the inputs of reentrant checkpoints and not to parameters. `events.hooks` and
/// `events.nodes` must be sorted by start time.
void drop_checkpoint_inputs(Events& events);

}  // namespace gradsync::cli
