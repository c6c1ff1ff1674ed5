// Tests when and where a communication hook runs, and its faults. combinations_suite.cpp checks its results.
#include <future>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class CommHooks : public OnEveryRank {
 protected:
  /// Returns a hook that averages, and before that calls `first` with the bucket's index.
  static CommHook averaging_after(const std::function<void(std::size_t)>& first) {
    return {"test", [first](const GradBucket& bucket, const ProcessGroup& ranks) {
              first(bucket.index);
              ranks.allreduce(bucket.buffers, {.op = ReduceOp::mean}).wait();
            }};
  }

  const int last_ = size_ - 1;
};

TEST_P(CommHooks, ComputeAndCollectivesRunInOrder) {
  const Buffer largest = machine().buffer(Values(300));
  const CommHook hook{"ten times the sum of the maxima", [&](const GradBucket& bucket, const ProcessGroup& ranks) {
                        machine().copy(largest, bucket.gradients[0], bucket.stream);
                        ranks.allreduce(largest, {.op = ReduceOp::max}).wait();
                        machine().copy(bucket.gradients[0], largest);
                        ranks.allreduce(bucket.gradients, {.scale = 10});
                      }};
  Backward backward(group(), machine(), parameters_of({300, 300}),
                    {.storage = Storage::staged, .first_bucket_bytes = 1, .comm_hook = hook});
  const Step step = backward.pass(rank_ + 1);
  for (const ParameterId id : {0U, 1U}) EXPECT_TRUE(backward.holds(step, id, 10 * size_ * size_));
}

// The second bucket cannot end until the first has been taken, so this hangs if any of these calls waits too long.
TEST_P(CommHooks, AHookThatWaitsDelaysNeitherBackwardNorEarlierResults) {
  if (GetParam().nccl) GTEST_SKIP() << "on NCCL a hook only enqueues";
  std::promise<void> taken;
  const auto hook = averaging_after([gate = taken.get_future().share()](std::size_t index) {
    if (index == 1) gate.wait();
  });
  Backward backward(group(), machine(), parameters_of({5, 5}),
                    {.first_bucket_bytes = 1, .bucket_results = true, .comm_hook = hook});
  backward->begin();
  for (const ParameterId id : {1U, 0U}) backward.produce(id, 2);
  EXPECT_EQ(backward->next_bucket().value_or(ReducedBucket()).parameters, std::vector<ParameterId>{1});
  taken.set_value();
  EXPECT_TRUE(backward.holds(backward->finish(), 0, 2));
}

TEST_P(CommHooks, OneThatThrowsFailsTheGroup) {
  const ProcessGroup own = new_group();
  Reducer* reducer = nullptr;
  const auto hook = averaging_after([&](std::size_t /*index*/) {
    if (rank_ == last_) std::ignore = reducer->plan();
  });
  Backward backward(own, machine(), parameters_of({5}), {.comm_hook = hook});
  reducer = backward.operator->();
  world::barrier();
  EXPECT_TRUE(blames({last_}, [&] { backward.pass(1).synchronize(); },
                     {"step 0 failed in the hook of bucket 0", "\"test\" threw", "must not call its Reducer"}));
}

TEST_P(CommHooks, OneThatHangsFailsTheGroup) {
  if (size_ != 2) GTEST_SKIP() << "one world size is enough";
  const ProcessGroup own = short_timeout_group();
  std::promise<void> release;
  const auto hook = averaging_after([hangs = rank_ == 1, gate = release.get_future().share()](std::size_t /*index*/) {
    if (hangs) gate.wait();
  });
  Backward backward(own, machine(), parameters_of({5}), {.comm_hook = hook});
  auto stepping = std::async(std::launch::async,
                             [&] { return blames<TimeoutError>({1}, [&] { backward.pass(1).synchronize(); }); });
  // On NCCL the hook holds up its caller.
  if (rank_ == 0 || !GetParam().nccl) stepping.wait();
  world::barrier();
  release.set_value();
  EXPECT_TRUE(stepping.get());
}

TEST_P(CommHooks, TheRanksCompareItsName) {
  CommHook hook = averaging_after([](std::size_t /*index*/) {});
  EXPECT_TRUE(throws<UsageError>([&] { Reducer(group(), {}, {.comm_hook = {"", hook.reduce}}); }, {"a name"}));
  EXPECT_TRUE(
      throws<UsageError>([&] { Reducer(group(), {}, {.wire_dtype = DType::i8, .comm_hook = hook}); }, {"wire_dtype"}));
  if (size_ == 1) return;
  if (rank_ == last_) hook.name = "other";
  EXPECT_TRUE(throws<GroupError>([&] { Reducer(new_group(), {}, {.comm_hook = hook}); },
                                 {"comm_hook", "\"test\"", "\"other\""}));
}

std::vector<Setup> one_setup_of_each_backend() {
  std::vector<Setup> setups = all_setups();
  std::erase_if(setups,
                [](const Setup& setup) { return setup.small_rounds && setup.name != std::string_view("mpi_device"); });
  return setups;
}

GRADSYNC_RUN_ON(CommHooks, one_setup_of_each_backend());

}  // namespace
}  // namespace gradsync::test
