// Tests sharded results, wire types and the gradient norm against the serial reference.
#include <cmath>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class Results : public OnEveryRank {
 protected:
  static std::vector<Values> inputs_of(const std::vector<Parameter>& parameters, ParameterId id, std::uint64_t seed) {
    return terms(seed + id, element_count(parameters[id]), parameters[id].dtype);
  }

  /// Runs a pass whose hooks fire in registration order, so that rebuilding the buckets changes the plan.
  Step run_pass(Backward& backward, const std::vector<Parameter>& parameters, std::uint64_t seed,
                double weight = 1) const {
    backward->begin({.weight = weight});
    for (ParameterId id = 0; id < parameters.size(); ++id) backward.produce(id, inputs_of(parameters, id, seed)[self_]);
    return backward->finish();
  }

  static Values cut(const Values& values, Shard shard) {
    const auto own = std::span(values).subspan(shard.begin, shard.count);
    return {own.begin(), own.end()};
  }

  static std::vector<Values> cut(std::vector<Values> all, Shard shard, DType dtype) {
    for (Values& values : all) values = rounded(cut(values, shard), dtype);
    return all;
  }

  const std::vector<Parameter> mixed_{{"a", {50, 41}},   {"b", {3}, DType::bf16},   {"scalar", {}, DType::f64},
                                      {"empty", {4, 0}}, {"c", {2304}, DType::f16}, {"d", {70}},
                                      {"e", {9001}}};
};

TEST_P(Results, ShardsTileEachParameterAndSurviveRebuildingBuckets) {
  for (const Storage storage : kStorages) {
    const bool deterministic = storage == Storage::inplace;
    Backward backward(group(), machine(), mixed_,
                      {.storage = storage, .deterministic = deterministic, .first_bucket_bytes = 1, .sharded = true});
    std::vector<Shard> owned;
    for (ParameterId id = 0; id < mixed_.size(); ++id) {
      owned.push_back(backward->shard(id));
      std::size_t end = 0;
      for (int rank = 0; rank < size_; end += backward->shard(id, rank++).count)
        EXPECT_EQ(backward->shard(id, rank).begin, end);
      EXPECT_EQ(end, element_count(mixed_[id]));
    }
    const Layout first = layout_of(backward->plan());
    for (const std::uint64_t seed : {0U, 100U}) {
      const Step step = run_pass(backward, mixed_, seed);
      for (ParameterId id = 0; id < mixed_.size(); ++id) {
        const DType dtype = mixed_[id].dtype;
        EXPECT_TRUE(is_reduction(cut(backward.result(step, id), owned[id]),
                                 cut(inputs_of(mixed_, id, seed), owned[id], dtype), dtype, {.op = ReduceOp::mean},
                                 exact() || deterministic))
            << name_of(storage) << ' ' << mixed_[id].name;
      }
    }
    EXPECT_NE(layout_of(backward->plan()), first);
  }
}

TEST_P(Results, ShardsAreGatheredInAnyTypeAndMemory) {
  const auto parameters = parameters_of({9001, 3, 0, 2304, 200, 77});
  Reducer reducer(group(), parameters, {.sharded = true});
  const Allocation shared = group().allocate(9001 * sizeof(double));
  const std::array types{DType::f64, DType::bf16, DType::f32, DType::f32, DType::bf16, DType::f32};
  std::vector<Buffer> weights;
  std::vector<Values> expected;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const auto all = terms(id, element_count(parameters[id]), types.at(id));
    weights.push_back(id == 0 ? shared.as(DType::f64) : machine().buffer(all[self_], types.at(id)));
    machine().write(weights[id], all[self_]);
    Values& gathered = expected.emplace_back();
    for (int rank = 0; rank < size_; ++rank) {
      std::ranges::copy(cut(all[static_cast<std::size_t>(id == 5 ? rank_ : rank)], reducer.shard(id, rank)),
                        std::back_inserter(gathered));
    }
  }
  std::vector<Buffer> given = weights;
  given[5].count = 0;
  reducer.allgather_shards(given).wait();
  for (ParameterId id = 0; id < parameters.size(); ++id)
    EXPECT_TRUE(same(machine().read(weights[id]), expected[id])) << id;

  given[5].count = 76;
  EXPECT_TRUE(throws<UsageError>([&] { reducer.allgather_shards(given); }, {"\"p5\" has 77 elements"}));
  EXPECT_TRUE(throws<UsageError>([&] { reducer.allgather_shards(given[0]); }, {"1 buffers for 6 parameters"}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = reducer.shard(0, size_); }, {"no rank"}));
  reducer.begin();
  EXPECT_TRUE(throws<UsageError>([&] { reducer.allgather_shards(weights); }, {"a pass is running"}));
}

// The first parameter is large enough to be a part by itself, and to be sent where it lies.
TEST_P(Results, WholeParametersAreReducedToTheirOwnersAndGatheredInParts) {
  if (GetParam().small_rounds) GTEST_SKIP() << "it would take thousands of rounds";
  const auto parameters = parameters_of({270'000, 5, 300});
  Backward backward(group(), machine(), parameters, {.sharded = true, .shard_rule = ShardRule::whole_parameters});
  const Step step = backward.pass(rank_);
  const std::vector<int> owners = parameter_owners(parameters, size_);
  for (ParameterId id = 0; id < 3; ++id)
    EXPECT_EQ(backward->shard(id).count, owners[id] == rank_ ? element_count(parameters[id]) : 0);
  const auto works =
      backward->allgather_in_forward_order({backward.gradient(0), backward.gradient(1), backward.gradient(2)});
  for (ParameterId id = 0; id < 3; ++id) {
    works.at(id).wait();
    const Buffer tail = part(backward.gradient(id), element_count(parameters[id]) - 5, 5);
    for (const double value : machine().read(tail)) EXPECT_NEAR(value, (size_ - 1) / 2.0, 1e-6);
  }
}

TEST_P(Results, TakingBucketsEndsBackwardAndRulesOutAbandon) {
  Backward backward(group(), machine(), parameters_of({3, 3}),
                    {.find_unused_parameters = true, .step_agreement = true, .bucket_results = true});
  backward->begin();
  EXPECT_TRUE(throws<UsageError>([&] { backward->abandon(); }, {"bucket_results"}));
  EXPECT_TRUE(backward->next_bucket());
  EXPECT_TRUE(throws<UsageError>([&] { backward.mark(0); }, {"has ended this pass's backward"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->begin(); }, {"a pass is running"}));
  EXPECT_FALSE(backward->next_bucket());
  EXPECT_TRUE(backward->finish().reduced());
  backward->begin({.sync = false});
  EXPECT_TRUE(throws<UsageError>([&] { backward->next_bucket(); }, {"only accumulates"}));
}

TEST_P(Results, ShardsTakeWeightsAndUnusedGradients) {
  const auto parameters = parameters_of({700, 300, 200});
  for (const Storage storage : {Storage::views, Storage::staged}) {
    Backward backward(group(), machine(), parameters,
                      {.storage = storage,
                       .find_unused_parameters = true,
                       .deterministic = true,
                       .step_agreement = true,
                       .sharded = true});
    Values weights(ranks_);
    for (std::size_t rank = 0; rank < ranks_; ++rank) weights[rank] = 1.5 + static_cast<double>(rank);
    backward->begin({.weight = weights[self_]});
    backward.produce(0, inputs_of(parameters, 0, 1)[self_]);
    if (rank_ == 0) backward.produce(1, inputs_of(parameters, 1, 1)[0]);
    const Step step = backward->finish();
    for (ParameterId id = 0; id < 2; ++id) {
      auto all = inputs_of(parameters, id, 1);
      for (std::size_t rank = 1; id == 1 && rank < ranks_; ++rank) all[rank] = Values(300);
      const Shard shard = backward->shard(id);
      EXPECT_TRUE(
          same(cut(backward.result(step, id), shard), cut(weighted_reference(all, weights, DType::f32), shard)));
    }
    EXPECT_FALSE(step.used(2));
  }
}

TEST_P(Results, ANarrowWireTypeRoundsTheInputsAndTheResult) {
  const std::vector<Parameter> parameters{
      {"a", {9001}}, {"b", {3}}, {"wide", {5}, DType::f64}, {"half", {9}, DType::f16}};
  for (unsigned choice = 0; choice < 8; ++choice) {
    const DType wire = choice % 3 == 0 ? DType::f16 : DType::bf16;
    const bool deterministic = (choice & 1U) != 0;
    const bool sharded = (choice & 2U) != 0;
    const Storage storage = (choice & 4U) != 0 ? Storage::staged : Storage::views;
    Backward backward(group(), machine(), parameters,
                      {.storage = storage, .deterministic = deterministic, .sharded = sharded, .wire_dtype = wire});
    const Step step = run_pass(backward, parameters, choice);
    for (ParameterId id = 0; id < parameters.size(); ++id) {
      const DType sent_as = parameters[id].dtype == DType::f32 && size_ > 1 ? wire : parameters[id].dtype;
      const Shard shard = backward->shard(id);
      const Values got = cut(backward.result(step, id), shard);
      EXPECT_TRUE(is_reduction(got, cut(inputs_of(parameters, id, choice), shard, sent_as), sent_as,
                               {.op = ReduceOp::mean}, exact() || deterministic))
          << choice << ' ' << parameters[id].name;
      EXPECT_TRUE(same(got, rounded(got, sent_as)));
      EXPECT_TRUE(sharded || same_on_all_ranks(got));
    }
  }
}

TEST_P(Results, OnlyValuesThatOverflowAnF16WireTypeBecomeInf) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  Backward backward(group(), machine(), parameters_of({3}), {.wire_dtype = DType::f16});
  backward->begin();
  backward.produce(0, Values{1e9, 49152, std::nan("")});
  EXPECT_TRUE(same(backward.result(backward->finish(), 0), {HUGE_VAL, 49152, std::nan("")}));
}

// A sum in bf16 would stay at 256, because bf16 values near 256 are 2 apart and each added 1 is rounded away.
TEST_P(Results, AWideWireTypeKeepsSmallTerms) {
  for (const bool sharded : {false, true}) {
    Backward backward(group(), machine(), {{"w", {512}, DType::bf16}},
                      {.op = ReduceOp::sum, .sharded = sharded, .wire_dtype = DType::f32});
    const Values got = cut(backward.result(backward.pass(rank_ == 0 ? 256 : 1), 0), backward->shard(0));
    EXPECT_TRUE(same(got, rounded(Values(got.size(), 255.0 + size_), DType::bf16)));
  }
  EXPECT_TRUE(throws<UsageError>([&] { Reducer(group(), {}, {.wire_dtype = DType::f64}); }, {"wire_dtype is f64"}));
}

TEST_P(Results, TheNormHasTheSameBitsOnAllRanksWhateverTheStoragePlanOrSharding) {
  double squares = 0;
  for (ParameterId id = 0; id < mixed_.size(); ++id) {
    for (const double value : reference(inputs_of(mixed_, id, 7), mixed_[id].dtype, {.op = ReduceOp::mean}))
      squares += value * value;
  }
  std::optional<double> first;
  for (const Storage storage : kStorages) {
    Backward backward(group(), machine(), mixed_,
                      {.storage = storage,
                       .deterministic = true,
                       .first_bucket_bytes = storage == Storage::views ? 1U : 1U << 20,
                       .sharded = storage == Storage::inplace,
                       .compute_norm = true});
    const Step step = run_pass(backward, mixed_, 7);
    const Values on_device = machine().read(backward->norm_buffer().as(DType::f64));
    const GradientNorm norm = step.norm();
    EXPECT_NEAR(norm.value, std::sqrt(squares), 1e-12 * norm.value);
    EXPECT_TRUE(norm.finite);
    EXPECT_EQ(on_device, (Values{norm.value, 0}));
    EXPECT_TRUE(same_on_all_ranks(on_device));
    EXPECT_EQ(norm.value, first.value_or(norm.value));
    EXPECT_EQ(step.collectives() == 0, size_ == 1);
    first = norm.value;
  }
}

TEST_P(Results, TheNormFlagsOneBadElementOfOneRankAndRecovers) {
  Backward backward(group(), machine(), parameters_of({1000}), {.sharded = true, .compute_norm = true});
  for (const double odd : {HUGE_VAL, std::nan(""), 1e37}) {
    Values values(1000, 1);
    if (rank_ == 0) values.back() = odd;
    backward->begin();
    backward.produce(0, values);
    EXPECT_EQ(backward->finish().norm().finite, std::isfinite(odd));
    EXPECT_EQ(machine().read(backward->norm_buffer().as(DType::f64))[1], std::isfinite(odd) ? 0 : 1);
  }
  backward->begin({.sync = false});
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = backward->finish().norm(); }, {"reduced nothing"}));
}

TEST_P(Results, TheNormOfNoParametersIsZero) {
  Backward backward(group(), machine(), {}, {.sharded = true, .compute_norm = true});
  EXPECT_EQ(backward.pass(0).norm().value, 0);
}

GRADSYNC_RUN_ON(Results, all_setups());

}  // namespace
}  // namespace gradsync::test
