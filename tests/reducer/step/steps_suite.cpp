// Tests steps that succeed: storage, bucketing, overlap, hooks and gradient accumulation.
#include <thread>

#include <gradsync/planning.hpp>

#include "tests/support/backward.hpp"
#include "tests/support/files.hpp"

namespace gradsync::test {
namespace {

/// This bucket size puts every gradient in a bucket of its own.
constexpr std::size_t kTiny = 1;

class Steps : public OnEveryRank {
 protected:
  /// Each rank's gradient is `own_` times some factor, so the mean is `mean_` times that factor.
  const double own_ = rank_ + 1;
  const double mean_ = (size_ + 1) / 2.0;
};

TEST_P(Steps, AverageEveryTypeInEveryStorage) {
  const std::vector<Parameter> parameters{
      {"a", {50, 41}},           {"b", {3}, DType::bf16},   {"scalar", {}, DType::f64},
      {"empty", {4, 0}},         {"c", {4001}, DType::f16}, {"d", {7}},
      {"e", {2222}, DType::bf16}};
  for (const Storage storage : kStorages) {
    for (const bool deterministic : {false, true}) {
      Backward backward(group(), machine(), parameters,
                        {.storage = storage, .deterministic = deterministic, .bucket_bytes = 4096});
      for (std::uint64_t seed = 0; seed < 200; seed += 100) {
        const auto inputs_of = [&](ParameterId id) {
          return terms(seed + id, element_count(parameters[id]), parameters[id].dtype);
        };
        backward->begin();
        for (ParameterId id = 0; id < parameters.size(); ++id) backward.produce(id, inputs_of(id)[self_]);
        const Step step = backward->finish();
        for (ParameterId id = 0; id < parameters.size(); ++id) {
          const Values got = backward.result(step, id);
          EXPECT_TRUE(
              is_reduction(got, inputs_of(id), parameters[id].dtype, {.op = ReduceOp::mean}, exact() || deterministic));
          EXPECT_TRUE(same_on_all_ranks(got));
          EXPECT_TRUE(step.used(id));
          EXPECT_EQ(step.gradient(id).data, backward.gradient(id).data);
        }
      }
    }
  }
}

TEST_P(Steps, CanSumInstead) {
  Backward backward(group(), machine(), parameters_of({9}), {.op = ReduceOp::sum});
  EXPECT_TRUE(backward.holds(backward.pass(own_), 0, mean_ * size_));
}

TEST_P(Steps, ViewsStartAsAlignedZerosAndCanBeZeroed) {
  Backward backward(group(), machine(), parameters_of({3, 70, 1}));
  for (int round = 0; round < 2; ++round) {
    for (ParameterId id = 0; id < 3; ++id) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(backward.gradient(id).data) % 256, 0U);
      EXPECT_TRUE(same(machine().read(backward.gradient(id)), Values(backward.gradient(id).count)));
    }
    backward.pass(own_);
    backward->zero_gradients();
  }
}

TEST_P(Steps, RebuildBucketsOnceFromRankZerosOrderWithoutMovingMemory) {
  Backward backward(group(), machine(), parameters_of({10, 10, 10, 10, 10}),
                    {.first_bucket_bytes = 1, .bucket_bytes = 80});
  EXPECT_EQ(layout_of(backward->plan()), (Layout{{4}, {3, 2}, {1, 0}}));
  using Order = std::vector<ParameterId>;
  for (const Order& order : {rank_ == 0 ? Order{2, 0, 4, 1, 3} : Order{0, 1, 2, 3, 4}, Order{3, 1, 0, 2, 4}}) {
    backward->begin();
    for (const ParameterId id : order) backward.produce(id, own_ * static_cast<double>(id));
    const Step step = backward->finish();
    EXPECT_EQ(step.collectives(), size_ == 1 ? 0U : 3U);
    EXPECT_EQ(layout_of(backward->plan()), (Layout{{2}, {0, 4}, {1, 3}}));
    for (const ParameterId id : order) {
      EXPECT_TRUE(backward.holds(step, id, mean_ * static_cast<double>(id)));
      EXPECT_EQ(backward->gradient(id).data, backward.gradient(id).data);
    }
  }
}

TEST_P(Steps, KeepAGivenPlan) {
  const Plan plan{{{{0, 2}}, {{1}}}};
  Backward backward(group(), machine(), parameters_of({5, 6, 7}), {.plan = plan});
  for (int step = 0; step < 2; ++step) EXPECT_TRUE(backward.holds(backward.pass(own_), 2, mean_));
  EXPECT_EQ(layout_of(backward->plan()), layout_of(plan));
}

TEST_P(Steps, KeepThePlanOfAFile) {
  const Plan plan{{{{0, 2}}, {{1}}}};
  Files files;
  const std::string path = files.add(format_plan(plan, parameters_of({5, 6, 7})));
  Backward backward(group(), machine(), parameters_of({5, 6, 7}), {.plan_file = path});
  for (int step = 0; step < 2; ++step) EXPECT_TRUE(backward.holds(backward.pass(own_), 2, mean_));
  EXPECT_EQ(layout_of(backward->plan()), layout_of(plan));
  // The group must outlive the exception. If unwinding destroyed it, a slower rank would get that error instead of its
  // own FileError.
  const auto other = new_group();
  EXPECT_TRUE(
      throws<FileError>([&] { Reducer(other, parameters_of({5, 6, 8}), {.plan_file = path}); }, {"another model"}));
}

TEST_P(Steps, LaunchFullBucketsInPlanOrderUnlessOverlapIsOff) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  for (const bool overlap : {true, false}) {
    Backward backward(group(), machine(), parameters_of({1, 2, 3}),
                      {.overlap = overlap, .first_bucket_bytes = kTiny, .bucket_bytes = kTiny, .record_timings = true});
    backward->begin();
    for (const ParameterId id : {1U, 2U, 0U}) backward.produce(id, own_);
    const auto timings = backward->finish().timings();
    ASSERT_EQ(timings.size(), 3U);
    EXPECT_LT(timings[1].ready_us, timings[0].ready_us);
    EXPECT_LE(timings[0].launched_us, timings[1].launched_us);
    EXPECT_EQ(timings[1].launched_us < timings[2].ready_us, overlap);
    for (const BucketTiming& bucket : timings) EXPECT_LE(bucket.started_us, bucket.done_us);
  }
}

TEST_P(Steps, InplaceGradientsMayBeAdjacentOnSomeRanksOnly) {
  const Buffer memory = machine().buffer(Values(50, 99));
  auto parameters = parameters_of({10, 10, 10, 10});
  const std::array<std::size_t, 4> starts =
      rank_ == 0 ? std::array<std::size_t, 4>{0, 10, 20, 30} : std::array<std::size_t, 4>{30, 40, 10, 0};
  for (ParameterId id = 0; id < 4; ++id) parameters[id].gradient = as_gradient(part(memory, starts.at(id), 10));
  Backward backward(group(), machine(), parameters, {.storage = Storage::inplace});
  backward->begin();
  for (ParameterId id = 0; id < 4; ++id) backward.produce(id, own_ * static_cast<double>(id + 1));
  const Step step = backward->finish();
  for (ParameterId id = 0; id < 4; ++id) EXPECT_TRUE(backward.holds(step, id, mean_ * static_cast<double>(id + 1)));
  EXPECT_TRUE(same(machine().read(part(memory, rank_ == 0 ? 40 : 20, 10)), Values(10, 99)));
}

TEST_P(Steps, StagedUsesTheLastPointerAndCopiesBackUnlessDeclined) {
  for (const bool copy_back : {true, false}) {
    Backward backward(group(), machine(), parameters_of({6}), {.storage = Storage::staged, .copy_back = copy_back});
    const Buffer last = machine().buffer(Values(6, own_));
    backward->begin({.sync = false});
    backward.produce(0, 99);
    backward->finish();
    backward->begin();
    backward->mark_ready(0, {.gradient = as_gradient(last)});
    const Step step = backward->finish();
    EXPECT_TRUE(backward.holds(step, 0, mean_));
    EXPECT_EQ(step.gradient(0).data == last.data, copy_back);
    EXPECT_TRUE(same(machine().read(last), copy_back ? backward.result(step, 0) : Values(6, own_)));
    EXPECT_TRUE(same(machine().read(backward.gradient(0)), Values(6, 99)));
  }
}

TEST_P(Steps, WaitForATiedWeightsLastHook) {
  auto parameters = parameters_of({4, 4, 4});
  parameters[2].hooks = 2;
  parameters[1].hooks = kUnknownHooks;
  parameters[0].hooks = 3;
  Backward backward(group(), machine(), parameters, {.first_bucket_bytes = kTiny, .bucket_bytes = kTiny});
  backward->begin();
  for (const double value : {99.0, own_}) backward.produce(2, value);
  for (const double value : {99.0, 98.0, 97.0, own_}) backward.produce(1, value);
  backward.produce(0, own_);
  const Step step = backward->finish();
  for (ParameterId id = 0; id < 3; ++id) EXPECT_TRUE(backward.holds(step, id, mean_));
}

TEST_P(Steps, AccumulateWithoutSendingFromTheFirstPassOn) {
  for (const Storage storage : kStorages) {
    Backward backward(group(), machine(), parameters_of({4, 4}), {.storage = storage});
    backward->begin({.sync = false});
    backward.produce(0, own_);
    backward.produce(1, own_);
    const Step local = backward->finish();
    EXPECT_FALSE(local.reduced());
    EXPECT_EQ(local.collectives(), 0U);
    EXPECT_TRUE(backward.holds(local, 0, own_));

    backward->begin();
    backward.produce(1, 2 * own_);
    const Step step = backward->finish();
    EXPECT_TRUE(step.reduced());
    EXPECT_TRUE(backward.holds(step, 0, mean_));
    EXPECT_TRUE(backward.holds(step, 1, 2 * mean_));
  }
}

TEST_P(Steps, CancelIsLocalUntilABucketIsLaunched) {
  Backward backward(group(), machine(), parameters_of({4, 4}));
  if (rank_ == 0) {
    backward->begin();
    backward.produce(1, 99);
    backward->cancel();
  }
  EXPECT_TRUE(backward.holds(backward.pass(own_), 1, mean_));
}

TEST_P(Steps, TakeHooksFromManyThreads) {
  constexpr ParameterId kCount = 64;
  Backward backward(group(), machine(), parameters_of(std::vector<std::int64_t>(kCount, 33)),
                    {.first_bucket_bytes = 500, .bucket_bytes = 500});
  for (int round = 1; round <= 3; ++round) {
    for (ParameterId id = 0; id < kCount; ++id) machine().write(backward.gradient(id), Values(33, own_ * round));
    backward->begin();
    {
      std::array<std::jthread, 4> threads;
      for (ParameterId first = 0; first < threads.size(); ++first) {
        threads.at(first) = std::jthread([&, first] {
          for (ParameterId id = first; id < kCount; id += 4) backward.mark(kCount - 1 - id);
        });
      }
    }
    const Step step = backward->finish();
    for (ParameterId id = 0; id < kCount; ++id) EXPECT_TRUE(backward.holds(step, id, mean_ * round));
  }
}

// Rank 0 launches its bucket before the application's collective, and the other ranks launch theirs after it. That
// could deadlock NCCL, so on NCCL the test sets `overlap = false`.
TEST_P(Steps, BucketsAreNeverMatchedWithTheApplicationsCollectives) {
  Backward backward(group(), machine(), parameters_of({4}), {.overlap = !GetParam().nccl});
  const Buffer loss = machine().buffer(Values(4, 100));
  backward->begin();
  if (rank_ == 0) backward.produce(0, own_);
  group().allreduce(loss).synchronize();
  if (rank_ != 0) backward.produce(0, own_);
  EXPECT_TRUE(backward.holds(backward->finish(), 0, mean_));
  EXPECT_TRUE(same(machine().read(loss), Values(4, 100.0 * size_)));
}

TEST_P(Steps, AModelMayHaveNoParameters) {
  Backward backward(group(), machine(), {});
  for (int step = 0; step < 2; ++step) EXPECT_EQ(backward.pass(0).collectives(), 0U);
}

GRADSYNC_RUN_ON(Steps, all_setups());

}  // namespace
}  // namespace gradsync::test
