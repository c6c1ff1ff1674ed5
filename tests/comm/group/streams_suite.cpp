// How operations are ordered with the caller's streams. A gate makes each race go the wrong way if it can.
#include <thread>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

/// Long enough for whatever is not held back to run.
constexpr std::chrono::milliseconds kAWhile{60};

class Streams : public OnEveryRank {
 protected:
  static Stream current() { return current_stream(group().device()); }

  void check_follows(Stream stream, const ReduceOptions& options) {
    const Buffer data = machine().buffer(Values(100, -1));
    const Buffer fresh = machine().buffer(Values(100, 1));
    Gate gate(stream);
    machine().copy(data, fresh, stream);
    const Work work = group().allreduce(data, options);
    std::this_thread::sleep_for(kAWhile);
    EXPECT_FALSE(work.done());
    gate.open();
    work.synchronize();
    EXPECT_TRUE(same(machine().read(data), Values(100, size_)));
  }
};

TEST_P(Streams, AnOperationFollowsTheCurrentStream) { check_follows(current(), {}); }

TEST_P(Streams, AnOperationFollowsANamedStream) {
  const Stream named = machine().new_stream();
  check_follows(named, {.stream = named});
}

TEST_P(Streams, AnOperationFollowsTheDefaultStream) {
  const StreamGuard guard(group().device(), Stream());
  check_follows(Stream(), {});
}

TEST_P(Streams, WaitHoldsBackTheStreamThatUsesTheResult) {
  const Buffer data = machine().buffer(Values(100, -1));
  const Buffer fresh = machine().buffer(Values(100, 1));
  const Buffer seen = machine().buffer(Values(100));
  const Stream user = machine().new_stream();
  Gate gate(current());
  machine().copy(data, fresh);
  const Work work = group().allreduce(data);
  const std::jthread opener([&] { std::this_thread::sleep_for(kAWhile), gate.open(); });
  work.wait({.stream = user});
  machine().copy(seen, data, user);
  EXPECT_TRUE(same(machine().read(seen, user), Values(100, size_)));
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
    std::this_thread::sleep_for(kAWhile);
    opened = true;
    gate.open();
  });
  group().barrier();
  EXPECT_TRUE(opened);
}

GRADSYNC_RUN_ON(Streams, device_setups());

}  // namespace
}  // namespace gradsync::test
