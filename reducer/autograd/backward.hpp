// A backward pass across workers. The worker that calls `backward` is its *coordinator*, and drives two phases.
//
// Exploring computes the dependencies. The coordinator walks the graph from the roots, and at each receive node asks
// the sender to continue from the matching send node. Every node then knows how many gradients it will get, so unused
// results are not waited for, and a parameter's hook can fire as soon as its gradient is complete.
//
// Running computes the gradients. All workers run their nodes concurrently, and send gradients straight to each other.
// The coordinator waits for one call to each worker, so it can tell which one is the straggler.
#pragma once

#include "reducer/autograd/contexts.hpp"

namespace gradsync::detail::remote {

void register_autograd_handlers(Contexts& contexts);

/// Implements `autograd::backward`, with this worker as the coordinator.
void run_backward(Contexts& contexts, ContextId context, std::vector<autograd::Root> roots,
                  std::optional<Timeout> timeout);

}  // namespace gradsync::detail::remote
