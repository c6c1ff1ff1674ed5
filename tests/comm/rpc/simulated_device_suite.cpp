// RPC tests that need the simulated GPU, which counts synchronisations and allocations and can run out of memory.
#include "tests/comm/rpc/workers.hpp"
#include "tests/sim/sim.hpp"
#include "tests/support/scarcity.hpp"

namespace gradsync::test {
namespace {

using SimulatedRpc = Workers;

TEST_P(SimulatedRpc, NeverSynchronisesTheDeviceAndReusesItsMemory) {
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
  // Without reuse there would be over 2000 allocations.
  EXPECT_LT(after.allocations - before.allocations, 100);
  agent().shutdown();
}

TEST_P(SimulatedRpc, ATensorThatDoesNotFitTheDeviceFailsItsCallAlone) {
#ifdef GRADSYNC_SANITIZED
  GTEST_SKIP() << "the simulated device's memory is the sanitizer's, which ends the process when it runs out";
#endif
  open({.threads = 1});
  agent().map_devices(1, {{Device::host(), device_of(1)}});
  const auto exchange = [&] { return read(remote(1, "echo", tensor({4}, Device::host()))); };
  if (rank_ == 1) agent().start();
  if (rank_ == 0) {
    EXPECT_EQ(exchange(), Values{4});
  }
  world::barrier();
  std::optional<MemoryLimit> limit;
  if (rank_ == 1) limit.emplace();
  world::barrier();
  run_on_rank_0([&] {
    // The first does not fit in pinned memory. The second does, but not on the device as well.
    for (const std::size_t size_bytes : {MemoryLimit::kTooManyBytes, MemoryLimit::kTooManyBytes / 2}) {
      const Tensor huge = agent().allocate(size_bytes, DType::u8);
      EXPECT_TRUE(fails_on(1, [&] { remote(1, "echo", huge); }, {"could not receive", "out of memory"}));
      EXPECT_EQ(exchange(), Values{4});
    }
  });
}

GRADSYNC_RUN_WITH_WORKERS(SimulatedRpc, true);

}  // namespace
}  // namespace gradsync::test
