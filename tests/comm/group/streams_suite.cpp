// Tests how collectives are ordered with the caller's streams. Each test blocks a stream with a `Gate`, so that a
// missing wait gives a wrong result every time instead of only when a race is lost.
#include <thread>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

/// This is long enough for any work that is not waiting for the blocked stream to run.
constexpr std::chrono::milliseconds kGateDelay{60};

class Streams : public OnEveryRank {
 protected:
  static Stream current() { return current_stream(group().device()); }

  void check_waits_for(Stream stream, const ReduceOptions& options) {
    const Buffer data = machine().buffer(Values(100, -1));
    const Buffer fresh = machine().buffer(Values(100, 1));
    Gate gate(stream);
    machine().copy(data, fresh, stream);
    const Work work = group().allreduce(data, options);
    std::this_thread::sleep_for(kGateDelay);
    EXPECT_FALSE(work.done());
    gate.open();
    work.synchronize();
    EXPECT_TRUE(same(machine().read(data), Values(100, size_)));
  }
};

TEST_P(Streams, AnOperationWaitsForTheCurrentStream) { check_waits_for(current(), {}); }

TEST_P(Streams, AnOperationWaitsForAGivenStream) {
  const Stream named = machine().new_stream();
  check_waits_for(named, {.stream = named});
}

TEST_P(Streams, AnOperationWaitsForTheDefaultStream) {
  const StreamGuard guard(group().device(), Stream());
  check_waits_for(Stream(), {});
}

TEST_P(Streams, WaitMakesTheConsumerStreamWaitForTheResult) {
  const Buffer data = machine().buffer(Values(100, -1));
  const Buffer fresh = machine().buffer(Values(100, 1));
  const Buffer seen = machine().buffer(Values(100));
  const Stream consumer = machine().new_stream();
  Gate gate(current());
  machine().copy(data, fresh);
  const Work work = group().allreduce(data);
  const std::jthread opener([&] { std::this_thread::sleep_for(kGateDelay), gate.open(); });
  work.wait({.stream = consumer});
  machine().copy(seen, data, consumer);
  EXPECT_TRUE(same(machine().read(seen, consumer), Values(100, size_)));
}

TEST_P(Streams, BarrierReturnsWhileOtherStreamsAreBlocked) {
  for (const Stream other : {machine().new_stream(), Stream()}) {
    Gate gate(other);
    group().barrier();
    EXPECT_FALSE(machine().idle(other));
    gate.open();
    machine().wait(other);
  }
}

TEST_P(Streams, BarrierDoesNotReturnBeforeTheCurrentStreamIsDone) {
  Gate gate(current());
  std::atomic<bool> opened = false;
  const std::jthread opener([&] {
    std::this_thread::sleep_for(kGateDelay);
    opened = true;
    gate.open();
  });
  group().barrier();
  EXPECT_TRUE(opened);
}

GRADSYNC_RUN_ON(Streams, device_setups());

}  // namespace
}  // namespace gradsync::test
