#include <cmath>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class Agreement : public OnEveryRank {
 protected:
  /// Makes a Reducer with `step_agreement` and three buckets.
  Backward with_agreement(Storage storage = Storage::views, const ProcessGroup& on = group()) {
    return {on,
            machine(),
            parameters_of({4, 4, 4}),
            {.storage = storage, .first_bucket_bytes = 1, .bucket_bytes = 1, .step_agreement = true}};
  }

  const bool last_ = rank_ == size_ - 1;
};

TEST_P(Agreement, WeightsEachRanksGradients) {
  const std::vector<Parameter> parameters{
      {"a", {3001}}, {"b", {700}, DType::bf16}, {"c", {9}, DType::f64}, {"d", {77}, DType::f16}};
  Values weights(ranks_);
  for (std::size_t rank = 0; rank < ranks_; ++rank) weights[rank] = 0.3 + (1.7 * static_cast<double>(rank));
  for (const Storage storage : {Storage::views, Storage::staged}) {
    for (const bool deterministic : {true, false}) {
      Backward backward(group(), machine(), parameters,
                        {.storage = storage, .deterministic = deterministic, .step_agreement = true});
      const auto inputs_of = [&](ParameterId id) {
        return terms(id, element_count(parameters[id]), parameters[id].dtype);
      };
      backward->begin({.step = 41, .weight = weights[self_]});
      for (ParameterId id = 0; id < parameters.size(); ++id) backward.produce(id, inputs_of(id)[self_]);
      const Step step = backward->finish();
      EXPECT_TRUE(step.reduced());
      EXPECT_EQ(step.number(), 41);
      EXPECT_NEAR(step.total_weight(), size_ * (0.3 + (0.85 * (size_ - 1))), 1e-9);
      for (ParameterId id = 0; id < parameters.size(); ++id) {
        const DType dtype = parameters[id].dtype;
        const Values got = backward.result(step, id);
        std::vector<Values> shares = inputs_of(id);
        for (std::size_t rank = 0; rank < ranks_; ++rank) {
          for (double& term : shares[rank]) term *= weights[rank] / step.total_weight();
        }
        // `is_reduction` allows one rounding for each term. An extra term of zeros allows for the rounding of the
        // weighting.
        shares.emplace_back(got.size());
        EXPECT_TRUE(deterministic || exact() ? same(got, weighted_reference(inputs_of(id), weights, dtype))
                                             : is_reduction(got, shares, dtype, {}, false));
        EXPECT_TRUE(same_on_all_ranks(got));
      }
    }
  }
}

TEST_P(Agreement, CostsTwoCollectivesAndCountsStepsByItself) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  Backward backward = with_agreement();
  for (int number = 0; number < 3; ++number) {
    const Step step = backward.pass(rank_ + 1);
    EXPECT_EQ(step.collectives(), 5U);
    EXPECT_EQ(step.number(), number);
    EXPECT_TRUE(backward.holds(step, 0, (size_ + 1) / 2.0));
  }
}

TEST_P(Agreement, WeightZeroNeedsNoHooksAndSendsZeros) {
  for (const Storage storage : kStorages) {
    Backward backward = with_agreement(storage);
    backward->begin({.weight = last_ ? 0.0 : 2.0});
    backward.produce(2, last_ ? std::nan("") : 5);
    for (ParameterId id = 0; id < 2 && !last_; ++id) backward.produce(id, 5);
    const Step step = backward->finish();
    EXPECT_EQ(step.reduced(), size_ > 1);
    for (ParameterId id = 0; id < 3 && size_ > 1; ++id) {
      EXPECT_TRUE(step.used(id) && backward.holds(step, id, 5));
    }
  }
}

TEST_P(Agreement, AllSkipAStepThatOneRankAbandonsAtAnyPoint) {
  for (const Storage storage : {Storage::views, Storage::staged}) {
    Backward backward = with_agreement(storage);
    std::int64_t number = 0;
    // The last rank abandons the step before `begin` (-2), in an accumulating pass (-1), or after 0 to 3 hooks.
    for (int point = -2; point <= 3; ++point) {
      if (last_ && point > -2) backward->begin({.sync = point >= 0});
      for (int hook = 0; last_ && hook < point; ++hook) backward.produce(static_cast<ParameterId>(2 - hook), 99);
      const Step skipped = last_ ? backward->abandon() : backward.pass(99);
      EXPECT_FALSE(skipped.reduced() || skipped.used(0));
      EXPECT_EQ(skipped.number(), number++);
      const Step next = backward.pass(3);
      EXPECT_TRUE(next.reduced() && backward.holds(next, 0, 3));
      EXPECT_EQ(next.number(), number++);
    }
  }
}

TEST_P(Agreement, BucketsAreRebuiltFromAPassThatRankZeroCompleted) {
  Backward backward = with_agreement();
  backward->begin();
  backward.produce(1, 1);
  backward->abandon();
  backward->begin();
  for (const ParameterId id : {0U, 2U, 1U}) backward.produce(id, 1);
  backward->finish();
  EXPECT_EQ(layout_of(backward->plan()), (Layout{{0}, {2}, {1}}));
}

// Rank r has data for r + 1 steps.
TEST_P(Agreement, RanksOutOfDataJoinAndReceiveEachResult) {
  for (const Storage storage : {Storage::views, Storage::staged}) {
    Backward backward = with_agreement(storage);
    int steps = 0;
    const auto check = [&](const Step& step) {
      EXPECT_EQ(step.number(), 10 * steps);
      EXPECT_EQ(step.total_weight(), size_ - steps);
      EXPECT_TRUE(step.used(1) && backward.holds(step, 1, (steps + 1 + size_) / 2.0));
      ++steps;
    };
    while (steps <= rank_) {
      backward->begin({.step = 10 * steps});
      for (ParameterId id = 0; id < 3; ++id) backward.produce(id, rank_ + 1);
      check(backward->finish());
    }
    while (const auto step = backward->join()) check(*step);
    EXPECT_EQ(steps, size_);
    EXPECT_TRUE(backward.holds(backward.pass(2), 0, 2)) << "the next epoch";
  }
}

TEST_P(Agreement, DifferentStepNumbersFailAllRanks) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  Backward backward = with_agreement(Storage::views, new_group());
  const auto step = [&] {
    backward->begin({.step = last_ ? 8 : 7});
    for (ParameterId id = 0; id < 3; ++id) backward.produce(id, 1);
    return backward->finish().reduced();
  };
  EXPECT_TRUE(
      blames(size_ == 2 ? std::vector{0, 1} : std::vector{size_ - 1}, step, {"brought step 7", "brought step 8"}));
}

TEST_P(Agreement, RejectsBadWeightsAndStepNumbersAndCancelsLocally) {
  Backward backward = with_agreement();
  for (const double weight : {-1.0, std::nan(""), HUGE_VAL}) {
    EXPECT_TRUE(throws<UsageError>([&] { backward->begin({.weight = weight}); }, {"begin", "weight"}));
  }
  EXPECT_TRUE(throws<UsageError>([&] { backward->begin({.step = -1}); }, {"begin", "step number"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->begin({.sync = false, .weight = 2}); }, {"synchronised"}));
  if (last_) {
    backward->begin({.weight = 9});
    EXPECT_TRUE(throws<UsageError>([&] { backward->join(); }, {"join", "window"}));
    backward->cancel();
  }
  EXPECT_EQ(backward.pass(1).total_weight(), size_);
}

GRADSYNC_RUN_ON(Agreement, all_setups());

}  // namespace
}  // namespace gradsync::test
