// What only the simulated device can count.
#include "tests/autograd/workers.hpp"
#include "tests/sim/sim.hpp"

namespace gradsync::test {
namespace {

using QuietCalls = Workers;

TEST_P(QuietCalls, NeverSynchroniseTheDeviceAndReuseTheirMemory) {
  const Tensor weight = parameter(Values(1000, 1));
  agent().handle("layer",
                 [&](const Request& request) { return Message{.tensors = {add(weight, request.tensors[0])}}; });
  const sim::Counts before = sim::counts(device_.index());
  for (int pass = 0; pass < 100; ++pass) {
    const Context context(engine());
    backward(context, remote((rank_ + 1) % 3, "layer", remote((rank_ + 2) % 3, "layer", weight)));
    EXPECT_EQ(gradient_of(weight), Values(1000, 1));
  }
  world::barrier();
  const sim::Counts after = sim::counts(device_.index());
  EXPECT_EQ(after.synchronisations, before.synchronisations);
  // Without reuse it would be over 2000.
  EXPECT_LT(after.allocations - before.allocations, 100);
  agent().shutdown();
}

GRADSYNC_RUN_WITH_WORKERS(QuietCalls, true);

}  // namespace
}  // namespace gradsync::test
