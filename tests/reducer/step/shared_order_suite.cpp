// On NCCL a group and its Reducers share one communicator, so all ranks must launch their buckets and their other
// collectives in the same order. These tests interleave the two.
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class SharedOrder : public OnEveryRank {
 protected:
  static constexpr ParameterId kLayers = 4;

  Backward one_bucket_per_layer(const ProcessGroup& own, ReducerOptions options) {
    options.op = ReduceOp::sum;
    options.first_bucket_bytes = options.bucket_bytes = 1;
    return {own, machine(), parameters_of(std::vector<std::int64_t>(kLayers, 50)), options};
  }

  /// Runs a step with an allreduce of the gradient's size after each layer, as SyncBatchNorm would issue. The last rank
  /// has no gradient for the layer `skipped`.
  void expect_step_with_collectives(Backward& backward, std::optional<ParameterId> skipped) {
    const Buffer statistics = machine().buffer(Values(50));
    backward->begin();
    for (ParameterId id = kLayers; id-- > 0;) {
      if (id != skipped || rank_ != size_ - 1) backward.produce(id, 1);
      machine().write(statistics, Values(50, 100));
      group().allreduce(statistics).wait();
      EXPECT_EQ(machine().read(statistics), Values(50, 100.0 * size_));
    }
    const Step step = backward->finish();
    for (ParameterId id = 0; id < kLayers && size_ > 1; ++id)
      EXPECT_TRUE(backward.holds(step, id, id == skipped ? size_ - 1 : size_));
  }

  /// Whether the first bucket is launched before `finish`.
  static bool overlaps(Backward& backward) {
    const std::vector<BucketTiming> timings = backward.pass(1).timings();
    return timings.front().launched_us <= timings.back().ready_us;
  }
};

TEST_P(SharedOrder, CollectivesInTheMiddleOfBackwardWork) {
  Backward backward = one_bucket_per_layer(group(), {});
  for (int step = 0; step < 3; ++step) expect_step_with_collectives(backward, std::nullopt);
}

TEST_P(SharedOrder, CollectivesInTheMiddleOfBackwardWorkWithUnusedParameters) {
  for (const bool agreement : {false, true}) {
    Backward backward = one_bucket_per_layer(group(), {.find_unused_parameters = true, .step_agreement = agreement});
    for (const ParameterId skipped : {3U, 1U, 2U}) expect_step_with_collectives(backward, skipped);
  }
}

TEST_P(SharedOrder, UnusedParametersAloneCostOnlyTheFirstStepItsOverlap) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  Backward plain = one_bucket_per_layer(group(), {.record_timings = true});
  EXPECT_TRUE(overlaps(plain));
  Backward backward = one_bucket_per_layer(group(), {.find_unused_parameters = true, .record_timings = true});
  EXPECT_FALSE(overlaps(backward));
  EXPECT_TRUE(overlaps(backward));
}

TEST_P(SharedOrder, TwoReducersInMismatchedOrderNeverGetEachOthersData) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = new_group();
  std::array<Backward, 2> both{one_bucket_per_layer(own, {}), one_bucket_per_layer(own, {})};
  for (Backward& backward : both) backward.pass(0).synchronize();
  for (std::size_t which = 0; which < both.size(); ++which) {
    both.at(which)->begin();
    for (ParameterId id = 0; id < kLayers; ++id)
      machine().write(both.at(which).gradient(id), Values(50, 1.0 + (99.0 * static_cast<double>(which))));
  }
  world::barrier();
  // On a slow rank, any of the following calls may be the one that throws.
  std::array<bool, 2> finished{};
  const auto run_step = [&] {
    for (const std::size_t which : rank_ == size_ - 1 ? std::array{1U, 0U} : std::array{0U, 1U}) {
      for (ParameterId id = kLayers; id-- > 0;) both.at(which).mark(id);
    }
    both[0]->finish();
    finished[0] = true;
    const Step second = both[1]->finish();
    finished[1] = true;
    second.synchronize();
  };
  EXPECT_TRUE(
      blames(size_ == 2 ? std::vector{0, 1} : std::vector{size_ - 1}, run_step,
             {"bucket 0 of step 1 of its Reducer 1", "bucket 0 of step 1 of its Reducer 2", "different orders"}));
  for (std::size_t which = 0; which < both.size() && finished.at(which); ++which) {
    EXPECT_EQ(machine().read(both.at(which)->skip_flag().as(DType::f32)), Values{1});
    for (ParameterId id = 0; id < kLayers; ++id) EXPECT_EQ(machine().read(both.at(which).gradient(id)), Values(50));
  }
}

TEST_P(SharedOrder, ACollectiveAndABucketInMismatchedOrderAreNamed) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = short_timeout_group();
  Backward backward = one_bucket_per_layer(own, {});
  const Buffer statistics = machine().buffer(Values(50));
  backward.pass(0).synchronize();
  own.allreduce(statistics).synchronize();
  const auto run_step = [&] {
    backward->begin();
    if (rank_ == size_ - 1) own.allreduce(statistics);
    for (ParameterId id = kLayers; id-- > 0;) backward.mark(id);
    if (rank_ != size_ - 1) own.allreduce(statistics);
    backward->finish().synchronize();
  };
  EXPECT_TRUE(throws<GroupError>(run_step, {"bucket 0 of step 1", "allreduce (sum) of 50 f32", "different orders"}));
}

GRADSYNC_RUN_ON(SharedOrder, std::vector{device_setups()[1]});

}  // namespace
}  // namespace gradsync::test
