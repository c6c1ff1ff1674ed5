#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

using Errors = OnEveryRank;

TEST_P(Errors, AMissingGradientFailsItsStepAndIsNamed) {
  Backward backward(new_group(), machine(), parameters_of({4, 4, 4}));
  backward.pass(1).synchronize();
  world::barrier();
  EXPECT_TRUE(throws<GroupError>([&] { backward->begin(), backward.produce(0, 1), backward->finish(); },
                                 {"step 1", "\"p1\" (and 1 more)", "find_unused_parameters"}));
  EXPECT_TRUE(throws<GroupError>([&] { backward->begin(); }, {"\"p1\""}));
}

TEST_P(Errors, OneRanksMistakeReachesAllAndNobodyGetsAResult) {
  Backward backward(new_group(), machine(), parameters_of({4, 4}));
  world::barrier();
  const auto step = [&] {
    backward->begin();
    backward.produce(0, 1);
    if (rank_ != size_ - 1) backward.produce(1, 1);
    backward->finish().synchronize();
  };
  EXPECT_TRUE(blames({size_ - 1}, step, {"has no gradient for \"p1\""}));
}

TEST_P(Errors, ATimeoutNamesTheRankTheStepAndTheParameter) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  for (const bool begun : {true, false}) {
    Backward backward(short_timeout_group(), machine(), parameters_of({4, 4, 4, 4}), {.first_bucket_bytes = 1});
    backward.pass(1).synchronize();
    const std::string straggler = "rank " + std::to_string(size_ - 1);
    const std::string message = begun ? "in bucket 1: " + straggler + " has not marked \"p1\" ready (and 1 more)"
                                      : "in bucket 0: " + straggler + " has not begun step 1";
    if (rank_ != size_ - 1) {
      EXPECT_TRUE(blames<TimeoutError>({size_ - 1}, [&] { backward.pass(1).synchronize(); },
                                       {"step 1 timed out after", message}));
    } else if (begun) {
      backward->begin();
      backward.produce(3, 1);
      backward.produce(2, 1);
    }
    world::barrier();
  }
}

TEST_P(Errors, MismatchedReducersFailAllRanksWithTheFirstDifference) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const auto differs = [&](const std::vector<Parameter>& parameters, const ReducerOptions& options,
                           std::string_view message) {
    const ProcessGroup own = new_group();
    const auto make = [&] {
      return rank_ == 1 ? Reducer(own, parameters, options) : Reducer(own, parameters_of({6, 4}));
    };
    return blames({1}, make, {message});
  };
  EXPECT_TRUE(
      differs(parameters_of({4, 6}), {}, R"(parameter 0: rank 0 has "p0" f32 [6], but rank 1 has "p0" f32 [4])"));
  EXPECT_TRUE(differs(parameters_of({6}), {}, R"(parameter 1: rank 0 has "p1" f32 [4], but rank 1 has none)"));
  EXPECT_TRUE(differs(parameters_of({6, 4, 1}), {.deterministic = true},
                      "deterministic: rank 0 has false, but rank 1 has true"));
  EXPECT_TRUE(differs(parameters_of({6, 4}), {.plan = Plan{{{{0, 1}}}}}, "the plan"));
}

TEST_P(Errors, OneHookTooManyFailsAndNamesTheParameter) {
  Backward backward(new_group(), machine(), parameters_of({4, 4}));
  backward->begin();
  backward.produce(1, 1);
  world::barrier();
  EXPECT_TRUE(throws<GroupError>([&] { backward.mark(1); }, {"\"p1\" ready 2 times", "hooks"}));
}

TEST_P(Errors, AHookAfterMarkUnusedFailsAndNamesTheParameter) {
  Backward backward(new_group(), machine(), parameters_of({4, 4}), {.find_unused_parameters = true});
  backward->begin();
  backward->mark_unused(1);
  world::barrier();
  EXPECT_TRUE(throws<GroupError>([&] { backward.mark(1); }, {"\"p1\"", "unused"}));
}

TEST_P(Errors, CancelAfterABucketIsLaunchedFailsTheGroup) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = new_group();
  Backward backward(own, machine(), parameters_of({4, 4}), {.first_bucket_bytes = 1});
  backward->begin();
  backward.produce(1, 1);
  world::barrier();
  backward->cancel();
  EXPECT_TRUE(throws<GroupError>([&] { backward->begin(); }, {"cancelled"}));
  EXPECT_TRUE(throws<GroupError>([&] { own.barrier(); }, {"cancelled"}));
}

TEST_P(Errors, MisuseNamesTheCallAndChangesNothing) {
  Backward backward(group(), machine(), parameters_of({4, 4}));
  EXPECT_TRUE(throws<UsageError>([&] { backward.mark(0); }, {"mark_ready", "begin"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->finish(); }, {"finish", "begin"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->begin({.weight = 2}); }, {"begin", "step_agreement"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->abandon(); }, {"abandon", "step_agreement"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->join(); }, {"join", "step_agreement"}));
  EXPECT_TRUE(throws<UsageError>([&] { return backward->gradient(2); }, {"gradient", "no parameter 2"}));
  backward->begin();
  backward.produce(1, 5);
  EXPECT_TRUE(throws<UsageError>([&] { backward->begin(); }, {"begin", "running"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->mark_ready(2); }, {"mark_ready", "no parameter 2"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->mark_ready(0, {.gradient = Gradient{}}); }, {"mark_ready", "staged"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->mark_unused(0); }, {"mark_unused", "find_unused_parameters"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->zero_gradients(); }, {"zero_gradients"}));
  backward.produce(0, 5);
  const Step step = backward->finish();
  EXPECT_TRUE(throws<UsageError>([&] { backward->finish(); }, {"finish"}));
  EXPECT_TRUE(throws<UsageError>([&] { return step.used(2); }, {"used", "no parameter 2"}));
  EXPECT_TRUE(throws<UsageError>([&] { return step.timings(); }, {"record_timings"}));
  EXPECT_TRUE(backward.holds(step, 1, 5));
  backward.pass(1);
  EXPECT_TRUE(throws<UsageError>([&] { return step.used(0); }, {"Step::used", "over"}));
}

TEST_P(Errors, AStagedGradientMustFitItsParameter) {
  Backward backward(group(), machine(), parameters_of({4}), {.storage = Storage::staged});
  const Gradient good = as_gradient(backward.gradient(0));
  backward->begin();
  for (const Gradient& bad :
       {Gradient{nullptr, 4, DType::f32, good.device}, Gradient{good.data, 3, DType::f32, good.device},
        Gradient{good.data, 4, DType::f16, good.device}, Gradient{good.data, 4, DType::f32, Device::cuda(99)}}) {
    EXPECT_TRUE(throws<UsageError>([&] { backward->mark_ready(0, {.gradient = bad}); }, {"mark_ready", "\"p0\""}));
  }
  EXPECT_TRUE(throws<UsageError>([&] { backward->mark_ready(0); }, {"mark_ready", "\"p0\""}));
  backward.produce(0, 2);
  EXPECT_TRUE(backward.holds(backward->finish(), 0, 2));
}

TEST_P(Errors, BadParametersAreRejectedAndLeaveTheGroupUsable) {
  const auto rejected = [&](const std::vector<Parameter>& parameters, const ReducerOptions& options,
                            std::string_view word) {
    return throws<UsageError>([&] { return Reducer(group(), parameters, options); }, {word});
  };
  const Gradient memory = as_gradient(machine().buffer(Values(4)));
  const Parameter held{"w", {4}, DType::f32, 1, memory};
  EXPECT_TRUE(rejected({{"w", {-1}}}, {}, "negative"));
  EXPECT_TRUE(rejected({{"w", {1LL << 40, 1LL << 40}}}, {}, "2^44"));
  EXPECT_TRUE(rejected({{"w", {4}, DType::i32}}, {}, "i32"));
  EXPECT_TRUE(rejected({{"w", {4}, DType::f32, 0}}, {}, "hooks"));
  EXPECT_TRUE(rejected({{"w", {4}}}, {.storage = Storage::inplace}, "inplace"));
  EXPECT_TRUE(rejected({held, held}, {.storage = Storage::inplace}, "overlap"));
  EXPECT_TRUE(rejected({{"w", {4}}}, {.op = ReduceOp::max}, "mean or sum"));
  EXPECT_TRUE(rejected({{"w", {4}}}, {.plan = Plan{}}, "\"w\""));
  group().barrier();
}

GRADSYNC_RUN_ON(Errors, all_setups());

}  // namespace
}  // namespace gradsync::test
