#include <rapidcheck.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include <gradsync/planning.hpp>

#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

/// Gradients of f32, in the order of backward.
struct Arrival {
  std::int64_t elements = 0;
  double at_us = 0;
};

Trace trace_of(const std::vector<Arrival>& arrivals) {
  Trace trace{.passes = {{}}};
  for (const auto& [elements, at_us] : arrivals) {
    trace.passes[0].ready.push_back({trace.parameters.size(), at_us});
    trace.parameters.push_back({"p" + std::to_string(trace.parameters.size()), {elements}});
  }
  return trace;
}

/// A megabyte takes a millisecond, after 100 us.
CostModel one_host() { return {.within_host = link_of(100, 1)}; }
constexpr std::int64_t kMegabyte = 250'000;

Scenario with_plan(Plan plan) { return {.options = {.plan = std::move(plan)}}; }
Plan one_each() { return {{{{0}}, {{1}}}}; }

TEST(Predictions, HideWhatBackwardCovers) {
  Trace trace = trace_of({{kMegabyte, 1000}, {2 * kMegabyte, 5000}});
  trace.passes[0].forward_us = 3000;
  const Prediction apart = predict(trace, one_host(), with_plan(one_each()));
  EXPECT_DOUBLE_EQ(apart.communication_us, 3200);
  EXPECT_DOUBLE_EQ(apart.exposed_us, 2100);
  EXPECT_DOUBLE_EQ(apart.step_us, 7100);
  EXPECT_DOUBLE_EQ(apart.efficiency, 8000.0 / 10100);
  EXPECT_DOUBLE_EQ(predict(trace, one_host(), with_plan({{{{0, 1}}}})).exposed_us, 3100);

  Scenario scenario = with_plan(one_each());
  scenario.time_scale = 0.1;
  EXPECT_DOUBLE_EQ(predict(trace, one_host(), scenario).step_us, 100 + 3200);
  scenario.options.overlap = false;
  EXPECT_DOUBLE_EQ(predict(trace, one_host(), scenario).step_us, 500 + 3200);
  scenario.ranks = 1;
  EXPECT_DOUBLE_EQ(predict(trace, {}, scenario).efficiency, 1);
}

TEST(Predictions, LaunchInPlanOrderAndWaitForUnusedGradientsAndLateRanks) {
  Trace trace = trace_of({{kMegabyte, 1000}, {kMegabyte, 5000}});
  EXPECT_DOUBLE_EQ(predict(trace, one_host(), with_plan({{{{1}}, {{0}}}})).exposed_us, 2200);

  trace.passes.push_back({.rank = 1, .backward_us = 6000, .ready = {{1, 2000}}});
  const Prediction prediction = predict(trace, one_host(), with_plan(one_each()));
  EXPECT_DOUBLE_EQ(prediction.step_us, 8200);
  ASSERT_EQ(prediction.ranks.size(), 2U);
  EXPECT_DOUBLE_EQ(prediction.ranks[0].statistics.exposed_us, 3200);
  EXPECT_DOUBLE_EQ(prediction.ranks[1].statistics.exposed_us, 2200);
}

TEST(Predictions, WaitForTheLastHookOfATiedWeight) {
  Trace trace = trace_of({{kMegabyte, 1000}, {kMegabyte, 2000}});
  trace.parameters[0].hooks = 2;
  trace.passes[0].ready.push_back({0, 9000});
  const Prediction prediction = predict(trace, one_host(), {.options = {.first_bucket_bytes = 1}});
  EXPECT_EQ(prediction.plan.buckets[0].parameters, std::vector<ParameterId>{1});
  EXPECT_DOUBLE_EQ(prediction.step_us, 10'100);
}

TEST(Predictions, ScaleWithRanksHostsWireTypeAndSharding) {
  const Trace trace = trace_of({{kMegabyte, 0}});
  const CostModel model{link_of(100, 1), link_of(1000, 0.1)};
  const auto step_us = [&](const Scenario& scenario) { return predict(trace, model, scenario).step_us; };
  EXPECT_NEAR(step_us({.ranks = 8}), (3 * 100) + (1000 * 2 * 7 / 8.0), 1e-6);
  EXPECT_NEAR(step_us({.ranks = 8, .ranks_per_host = 4}), (3 * 1000) + (10'000 * 2 * 7 / 8.0), 1e-6);
  EXPECT_NEAR(step_us({.ranks = 16'384}), (14 * 1000) + (20'000 * 16'383 / 16'384.0), 1e-6);
  EXPECT_NEAR(step_us({.options = {.wire_dtype = DType::bf16}}), 600, 1e-6);
  // The link within a host is the slower one only for tiny buckets.
  EXPECT_NEAR(predict(trace, {link_of(100, 10), link_of(0, 1)}, {.ranks = 4, .ranks_per_host = 2}).step_us, 1500, 1e-6);
  const Prediction sharded = predict(trace, model, {.options = {.sharded = true}});
  EXPECT_NEAR(sharded.step_us, 550, 1e-6);
  EXPECT_NEAR(sharded.gather_us, 550, 1e-6);
}

TEST(Predictions, PriceASumInF32AsAWideReduceScatterAndANarrowAllgather) {
  const auto sending_us = [](DType dtype, const ReducerOptions& options, bool over_mpi = false) {
    const Trace trace{.parameters = {{"w", {500'000}, dtype}}, .passes = {{.ready = {{0, 0}}}}};
    Link link = link_of(0, 1);
    link.over_mpi = over_mpi;
    return predict(trace, {link}, {.options = options}).communication_us;
  };
  EXPECT_NEAR(sending_us(DType::bf16, {}), 1000, 1e-6);
  EXPECT_NEAR(sending_us(DType::f16, {}), 1500, 1e-6);
  EXPECT_NEAR(sending_us(DType::bf16, {.wire_dtype = DType::f32}), 1500, 1e-6);
  EXPECT_NEAR(sending_us(DType::f16, {.sharded = true}), 1000, 1e-6);
  EXPECT_NEAR(sending_us(DType::f16, {.deterministic = true}), 1000, 1e-6);
  EXPECT_NEAR(sending_us(DType::f16, {}, true), 1000, 1e-6);
  EXPECT_NEAR(sending_us(DType::bf16, {.wire_dtype = DType::f32}, true), 1000, 1e-6);
}

/// A cluster with 4 ranks on each host, whose allreduce is a pipelined tree over the hosts. None of the model's laws
/// is.
Link tree_cluster(int hosts) {
  Link link{.ranks = 4 * hosts, .hosts = hosts};
  const double latency_us = 10 + (20 * std::log2(hosts));
  for (int power = 3; power <= 30; ++power) {
    const double sending_us = std::ldexp(1, power) / 10e3 * (1 - (1.0 / hosts));
    link.times.push_back({std::ldexp(1, power), std::pow(std::sqrt(latency_us) + std::sqrt(sending_us), 2)});
  }
  return link;
}

double bucket_us(const CostModel& model, std::int64_t elements, int hosts, Outlook outlook = Outlook::likely) {
  const Scenario scenario{.ranks = 4 * hosts, .ranks_per_host = 4, .outlook = outlook};
  return predict(trace_of({{elements, 0}}), model, scenario).communication_us;
}

TEST(Predictions, HaveARangeThatHoldsAnotherSizeOfJobAndNoneAtTheMeasuredOne) {
  for (const std::int64_t elements : {std::int64_t{1}, kMegabyte, 25 * kMegabyte, 500 * kMegabyte}) {
    for (const int measured : {2, 16, 512}) {
      const CostModel model{.between_hosts = tree_cluster(measured)};
      for (const int hosts : {2, 4, 16, 100, 512}) {
        const double truth_us = bucket_us({.between_hosts = tree_cluster(hosts)}, elements, hosts);
        const double low_us = bucket_us(model, elements, hosts, Outlook::best);
        const double high_us = bucket_us(model, elements, hosts, Outlook::worst);
        EXPECT_TRUE(low_us <= truth_us && truth_us <= high_us && high_us <= 4 * low_us)
            << elements << " elements from " << measured << " to " << hosts << " hosts: " << truth_us << " is not in "
            << low_us << " to " << high_us;
        EXPECT_EQ(low_us == high_us, hosts == measured);
      }
    }
  }
}

TEST(Predictions, InterpolateBetweenMeasuredSizesOfJob) {
  CostModel model;
  for (const int hosts : {64, 4, 1024}) merge_cost_models(model, {.between_hosts = tree_cluster(hosts)});
  EXPECT_EQ(model.between_hosts.value_or(Link()).hosts, 1024);
  for (const int hosts : {4, 16, 64, 256}) {
    const double truth_us = bucket_us({.between_hosts = tree_cluster(hosts)}, 25 * kMegabyte, hosts);
    EXPECT_NEAR(bucket_us(model, 25 * kMegabyte, hosts), truth_us, hosts == 4 || hosts == 64 ? 0 : truth_us / 10);
  }
  EXPECT_TRUE(
      throws<UsageError>([&] { merge_cost_models(model, {.between_hosts = tree_cluster(4)}); }, {"given already"}));
}

TEST(Predictions, HaveAWideRangeBetweenMeasurementsThatFitNoLawAndLeaveOutUnlikeHosts) {
  Link slow = tree_cluster(64);
  for (AllreduceTime& time : slow.times) time.time_us *= 20;
  CostModel model{.between_hosts = slow, .other_sizes = {tree_cluster(2)}};
  const double likely_us = bucket_us(model, kMegabyte, 8);
  EXPECT_GT(bucket_us(model, kMegabyte, 8, Outlook::worst), 2 * bucket_us(model, kMegabyte, 8, Outlook::best));
  model.other_sizes.push_back({.ranks = 8, .hosts = 8, .times = slow.times});
  EXPECT_EQ(bucket_us(model, kMegabyte, 8), likely_us);
}

TEST(Predictions, RejectWhatMakesNoSense) {
  const Trace trace = trace_of({{1, 0}});
  EXPECT_TRUE(throws<UsageError>([&] { predict(trace, one_host(), {.ranks = 16}); }, {"no link between hosts"}));
  EXPECT_TRUE(throws<UsageError>([&] { predict(trace, one_host(), {.ranks = 0}); }, {"not 0"}));
  EXPECT_TRUE(throws<UsageError>([&] { predict(trace, one_host(), {.time_scale = NAN}); }, {"time scale"}));
  EXPECT_TRUE(throws<UsageError>([&] { predict(trace, {Link{}}, {}); }, {"2 to 256 sizes"}));
  EXPECT_TRUE(throws<UsageError>([&] { predict(trace, one_host(), with_plan(one_each())); }, {"plan"}));
  EXPECT_TRUE(throws<UsageError>([&] { fastest_plan({}, one_host(), {}); }, {"no synchronised pass"}));
  EXPECT_TRUE(throws<UsageError>([] { link_of(1, 0); }, {"bandwidth"}));
}

/// Tries every plan that begins with `plan`, and goes on with the first few of the gradients that are left of one type.
// NOLINTNEXTLINE(misc-no-recursion)
double best_of_all_cuts(const Trace& trace, const CostModel& model, const Plan& plan = {}) {
  std::map<DType, std::vector<ParameterId>> left;
  for (ParameterId id = 0; id < trace.parameters.size(); ++id) {
    const auto has_it = [&](const Bucket& bucket) { return std::ranges::count(bucket.parameters, id) > 0; };
    if (std::ranges::none_of(plan.buckets, has_it)) left[trace.parameters[id].dtype].push_back(id);
  }
  double best_us =
      left.empty() ? predict(trace, model, with_plan(plan)).step_us : std::numeric_limits<double>::infinity();
  for (const auto& [dtype, ids] : left) {
    Plan longer = plan;
    longer.buckets.emplace_back();
    for (const ParameterId id : ids) {
      longer.buckets.back().parameters.push_back(id);
      best_us = std::min(best_us, best_of_all_cuts(trace, model, longer));
    }
  }
  return best_us;
}

TEST(FastestPlans, AreAsFastAsTheBestOfAllCuts) {
  const auto draw = [](int below) { return *rc::gen::resize(100, rc::gen::inRange(0, below)); };
  EXPECT_TRUE(rc::check([&] {
    std::vector<Arrival> arrivals(static_cast<std::size_t>(1 + draw(7)));
    const int longest_gap_us = 1 << draw(12);
    double now_us = 0;
    for (Arrival& arrival : arrivals) arrival = {draw(1 << draw(12)), now_us += draw(longest_gap_us)};
    // The cost curve is neither convex nor concave.
    Link link{.times = {{0, static_cast<double>(draw(200))}}};
    for (int knots = 1 + draw(5); knots > 0; --knots) {
      link.times.push_back(
          {link.times.back().size_bytes + 1 + draw(4000), link.times.back().time_us + draw(1 << draw(11))});
    }
    Trace trace = trace_of(arrivals);
    const int types = 1 + draw(3);
    for (Parameter& parameter : trace.parameters)
      parameter.dtype = std::array{DType::f32, DType::bf16, DType::f16}.at(static_cast<std::size_t>(draw(types)));
    const double step_us = predict(trace, {link}, with_plan(fastest_plan(trace, {link}, {}))).step_us;
    RC_ASSERT(std::abs(step_us - best_of_all_cuts(trace, {link})) < 1e-6);
  }));
}

TEST(FastestPlans, SendALateGradientAloneAndLeaveFewOtherBuckets) {
  std::vector<Arrival> arrivals;
  arrivals.reserve(101);
  for (int i = 0; i < 100; ++i) arrivals.push_back({kMegabyte / 10, i * 1000.0});
  arrivals.push_back({1, 200'000});
  const Plan plan = fastest_plan(trace_of(arrivals), one_host(), {});
  ASSERT_EQ(plan.buckets.size(), 2U);
  EXPECT_EQ(plan.buckets[1].parameters, std::vector<ParameterId>{100});
}

TEST(FastestPlans, KeepTypesApart) {
  Trace trace = trace_of({{kMegabyte, 0}, {kMegabyte, 1}, {kMegabyte, 2}, {kMegabyte, 3}});
  trace.parameters[1].dtype = trace.parameters[3].dtype = DType::bf16;
  const Plan plan = fastest_plan(trace, one_host(), {});
  ASSERT_EQ(plan.buckets.size(), 2U);
  EXPECT_EQ(plan.buckets[0].parameters, (std::vector<ParameterId>{0, 2}));
  EXPECT_EQ(plan.buckets[1].parameters, (std::vector<ParameterId>{1, 3}));
}

}  // namespace
}  // namespace gradsync::test
