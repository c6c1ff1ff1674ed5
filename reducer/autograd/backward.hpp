// A backward pass across workers. The worker that starts it *leads* it, in two phases.
//
// Exploring: the leader follows the graph from the roots, and asks the owner of each send node that it meets to go on
// from there. Afterwards every node knows how many gradients it will get, so a result that the loss never used is not
// waited for, and a parameter's hook can fire the moment that its gradient is whole.
//
// Running: all workers run their nodes at once, and send gradients straight to each other. The leader waits for one
// call to each. Since it talks to every worker itself, it can tell which one is late.
#pragma once

#include "reducer/autograd/contexts.hpp"

namespace gradsync::detail::remote {

/// Registers the internal handlers.
void register_autograd_handlers(Contexts& contexts);

/// Implements `autograd::backward`, with this worker as the coordinator.
void run_backward(Contexts& contexts, ContextId context, std::vector<autograd::Root> roots,
                  std::optional<Timeout> timeout);

}  // namespace gradsync::detail::remote
