#include <thread>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

class Failures : public OnEveryRank {
 protected:
  const int last_ = size_ - 1;
};

TEST_P(Failures, AnAbortedGroupThrowsTheSameErrorFromEveryCall) {
  const ProcessGroup own = new_group();
  const Buffer data = machine().buffer({1});
  own.abort("the first reason");
  own.abort("the second reason");
  EXPECT_TRUE(throws<GroupError>([&] { own.allreduce(data); }, {"aborted", "the first reason"}));
  EXPECT_TRUE(throws<GroupError>([&] { own.barrier(); }, {"the first reason"}));
  EXPECT_TRUE(throws<GroupError>([&] { return own.split(0); }, {"the first reason"}));
  EXPECT_TRUE(throws<GroupError>([&] { return own.allocate(8); }, {"the first reason"}));
}

TEST_P(Failures, AWaitForAnAbsentRankTimesOut) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = impatient_group();
  const Buffer data = machine().buffer(Values(10, 1));
  if (rank_ != last_) {
    EXPECT_TRUE(throws<TimeoutError>([&] { own.allreduce(data).synchronize(); }, {"timed out"}));
  }
  world::barrier();
  own.abort("the test is over");
}

TEST_P(Failures, AbortFromAnotherThreadEndsAWait) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = new_group();
  const Buffer data = machine().buffer(Values(10, 1));
  world::barrier();
  if (rank_ != last_) {
    const Work work = own.allreduce(data);
    const std::jthread other([&] { std::this_thread::sleep_for(200ms), own.abort("enough"); });
    EXPECT_TRUE(throws<GroupError>([&] { work.synchronize(); }, {"enough"}));
    // An aborted NCCL kernel exits as if it had finished.
    std::this_thread::sleep_for(100ms);
    EXPECT_TRUE(throws<GroupError>([&] { return work.done(); }, {"enough"}));
  }
  world::barrier();
  own.abort("the test is over");
}

TEST_P(Failures, ASplitGroupFailsAlone) {
  const std::optional<ProcessGroup> part = group().split(0);
  ASSERT_TRUE(part.has_value());
  if (part) part->abort("only this one");
  const Buffer data = machine().buffer({1});
  group().allreduce(data).wait();
  EXPECT_TRUE(same(machine().read(data), {static_cast<double>(size_)}));
}

GRADSYNC_RUN_ON(Failures, all_setups());

}  // namespace
}  // namespace gradsync::test
