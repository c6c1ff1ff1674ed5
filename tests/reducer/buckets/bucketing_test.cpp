#include "reducer/buckets/bucketing.hpp"

#include <rapidcheck.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "tests/support/numbers.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

using detail::ParameterTable;

ParameterTable draw_parameters() {
  return ParameterTable(*rc::gen::container<std::vector<Parameter>>(rc::gen::exec([] {
    return Parameter{.shape = {*rc::gen::inRange(0, 500)},
                     .dtype = kFloats.at(*rc::gen::element(0U, 1U, 1U, 1U, 2U, 3U))};
  })));
}

std::vector<ParameterId> draw_order(const ParameterTable& model) {
  std::vector<ParameterId> order(model.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(*rc::gen::arbitrary<std::uint32_t>()));
  return order;
}

TEST(Plans, EndWithASmallBucketIfThatSendsEnoughEarlier) {
  const auto sizes_of = [](const std::vector<std::int64_t>& kibibytes, const ReducerOptions& options = {}) {
    std::vector<Parameter> parameters;
    std::vector<ParameterId> order;
    for (const std::int64_t size : kibibytes) {
      order.push_back(parameters.size());
      parameters.push_back({.shape = {size * 256}});
    }
    std::vector<std::size_t> sizes;
    for (const Bucket& bucket :
         detail::make_plan(ParameterTable(parameters), order, detail::BucketLimits::of(options)).buckets)
      sizes.push_back(bucket.parameters.size());
    return sizes;
  };
  using Sizes = std::vector<std::size_t>;
  EXPECT_EQ(sizes_of({1024, 2000, 500, 512, 512}), (Sizes{1, 2, 2}));
  EXPECT_EQ(sizes_of({1024, 2000, 500, 90'000}), (Sizes{1, 2, 1}));
  EXPECT_EQ(sizes_of({1024, 2000, 512, 512}), (Sizes{1, 3}));
  EXPECT_EQ(sizes_of({1024, 2000, 500, 512, 512}, {.small_last_bucket = false}), (Sizes{1, 4}));
}

TEST(Plans, FollowTheOrderAndCloseBucketsAtTheirLimits) {
  EXPECT_TRUE(rc::check([] {
    const ParameterTable model = draw_parameters();
    const auto order = draw_order(model);
    const detail::BucketLimits limits{*rc::gen::inRange<std::size_t>(1, 1000), *rc::gen::inRange<std::size_t>(1, 5000)};
    const Plan plan = detail::make_plan(model, order, limits);
    detail::check_plan(plan, model);

    std::map<DType, std::vector<ParameterId>> expected;
    for (const ParameterId id : order) expected[model[id].dtype].push_back(id);
    std::map<DType, std::vector<ParameterId>> bucketed;
    std::ptrdiff_t full_at = -1;
    for (const Bucket& bucket : plan.buckets) {
      const ParameterId last = bucket.parameters.back();
      auto& so_far = bucketed[model[last].dtype];
      const std::size_t limit = so_far.empty() ? limits.first_bytes : limits.later_bytes;
      std::size_t size_bytes = 0;
      for (const ParameterId id : bucket.parameters) {
        RC_ASSERT(size_bytes < limit);
        size_bytes += model.size_bytes(id);
        so_far.push_back(id);
      }
      const bool last_of_its_type = last == expected[model[last].dtype].back();
      RC_ASSERT(size_bytes >= limit || last_of_its_type);
      const std::ptrdiff_t previous = std::exchange(full_at, std::ranges::find(order, last) - order.begin());
      RC_ASSERT(full_at > previous);
    }
    const bool same_order = bucketed == expected;
    RC_ASSERT(same_order);
  }));
}

TEST(Plans, PutUnseenParametersLastInReverse) {
  EXPECT_TRUE(rc::check([] {
    const ParameterTable model = draw_parameters();
    auto expected = draw_order(model);
    const auto seen = std::span(expected).first(*rc::gen::inRange<std::size_t>(0, model.size() + 1));
    std::ranges::sort(std::span(expected).subspan(seen.size()), std::greater());
    RC_ASSERT(detail::complete_order(seen, model.size()) == expected);
  }));
}

TEST(Plans, AreRejectedUnlessTheyFitTheModel) {
  const ParameterTable model({{"a", {1}}, {"b", {1}}, {"half", {1}, DType::f16}});
  const auto rejected = [&](std::vector<Bucket> buckets, std::string_view word) {
    return throws<UsageError>([&] { detail::check_plan({buckets}, model); }, {word});
  };
  EXPECT_TRUE(rejected({{{0}}, {{2}}}, "\"b\""));
  EXPECT_TRUE(rejected({{{0, 1}}, {{0}}, {{2}}}, "\"a\""));
  EXPECT_TRUE(rejected({{{0, 1, 2}}}, "f16"));
  EXPECT_TRUE(rejected({{{0, 1}}, {{2}}, {{3}}}, "3"));
  EXPECT_TRUE(rejected({{{0, 1}}, {}, {{2}}}, "empty"));
}

}  // namespace
}  // namespace gradsync::test
