#pragma once

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// The inputs of a reentrant checkpoint get gradients as parameters do. This takes theirs out of the hooks. The hooks
/// and the nodes must be sorted by when they begin.
void drop_checkpoint_inputs(Events& events);

}  // namespace gradsync::cli
