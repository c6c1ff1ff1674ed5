// Tests what the 8-bit wire promises beyond its error bound, which combinations_suite.cpp checks.
#include <cmath>
#include <numeric>

#include "reducer/reducer_core.hpp"
#include "reducer/reduction/quantized_reduction.hpp"
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class EightBits : public OnEveryRank {
 protected:
  void SetUp() override {
    OnEveryRank::SetUp();
    if (size_ == 1) GTEST_SKIP() << "needs another rank";
  }

  /// Runs step `number`, in which the parameters' gradients are `values`, and returns the results one after another.
  Values reduce(Reducer& reducer, const std::vector<Values>& values, std::optional<std::int64_t> number = {}) {
    reducer.begin({.step = number});
    for (ParameterId id = 0; id < values.size(); ++id) {
      machine().write(as_buffer(reducer.gradient(id)), values[id]);
      reducer.mark_ready(id);
    }
    const Step step = reducer.finish();
    Values all;
    for (ParameterId id = 0; id < values.size(); ++id)
      std::ranges::copy(machine().read(as_buffer(step.gradient(id))), std::back_inserter(all));
    return all;
  }
};

TEST_P(EightBits, TheBitsDependOnTheStepNumberButNotOnThePlanOrTheRounds) {
  const std::vector<Parameter> parameters{{"a", {5003}}, {"b", {77}}, {"c", {900}, DType::bf16}};
  const std::vector<Values> own{terms(1, 5003)[self_], terms(2, 77)[self_], terms(3, 900, DType::bf16)[self_]};
  ReducerOptions options{.step_agreement = true, .wire_dtype = DType::i8};
  Reducer plain(group(), parameters, options);
  options.first_bucket_bytes = options.bucket_bytes = 1;
  Reducer in_rounds = detail::ReducerAccess::make(group(), parameters, options, [](auto&... parts) {
    return std::make_unique<detail::QuantizedReduction>(parts..., 2500);
  });
  const Values first = reduce(plain, own, 7);
  EXPECT_TRUE(same_on_all_ranks(first));
  EXPECT_TRUE(same(reduce(in_rounds, own, 7), first));
  EXPECT_FALSE(same(reduce(plain, own, 8), first));
}

// Each block's first element sets its scale to 1. Rounding to nearest would turn all the others into 0 in every step.
TEST_P(EightBits, SmallElementsAreRightOnAverage) {
  constexpr int kSteps = 16;
  Values values(2048, 0.1);
  for (std::size_t i = 0; i < values.size(); i += 64) values[i] = 127;
  Reducer reducer(group(), parameters_of({2048}), {.wire_dtype = DType::i8});
  Values means(values.size());
  for (int step = 0; step < kSteps; ++step) {
    for (std::size_t i = 0; const double value : reduce(reducer, {values})) means[i++] += value / kSteps;
  }
  // An element's error has a standard deviation of at most 0.4 in a step, and so of 0.1 over these steps.
  std::ranges::transform(means, values, means.begin(), std::minus());
  EXPECT_NEAR(std::accumulate(means.begin(), means.end(), 0.0) / 2048, 0, 0.01);
  EXPECT_LT(std::sqrt(std::inner_product(means.begin(), means.end(), means.begin(), 0.0) / 2048), 0.11);
}

TEST_P(EightBits, InfAndNanStayWithinTheirBlocksAndExtremesSurvive) {
  Reducer reducer(group(), parameters_of({3, 3, 2, 2, 2}), {.wire_dtype = DType::i8});
  const bool odd = rank_ == size_ - 1;
  const Values got =
      reduce(reducer, {{1, odd ? HUGE_VAL : 1, 0}, {odd ? std::nan("") : 1, 1, 0}, {0, 0}, {3e38, -3e38}, {1e-25, 0}});
  EXPECT_TRUE(std::ranges::none_of(std::span(got).first(6), [](double value) { return std::isfinite(value); }));
  for (std::size_t i = 6; const double expected : {0.0, 0.0, 3e38, -3e38, 1e-25, 0.0})
    EXPECT_NEAR(got[i++], expected, std::abs(expected) / 63);
}

TEST_P(EightBits, AQuarterOfTheBytesIsSent) {
  const std::int64_t count = 1024L * size_;
  Backward backward(group(), machine(), parameters_of({count}), {.record_timings = true, .wire_dtype = DType::i8});
  EXPECT_EQ(backward.pass(1).statistics().wire_bytes, count + (count / 64));
}

GRADSYNC_RUN_ON(EightBits, all_setups());

}  // namespace
}  // namespace gradsync::test
