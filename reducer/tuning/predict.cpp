#include <algorithm>
#include <map>

#include "reducer/buckets/bucket_queue.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/tuning/cost.hpp"
#include "reducer/tuning/played_steps.hpp"

namespace gradsync {
namespace detail {
namespace {

/// A plan's buckets with their sizes, and with what each costs as its `done_us`.
StepStatistics priced(const Plan& plan, const ParameterTable& model, const CostModel& costs, const Scenario& scenario) {
  StepStatistics all;
  std::map<DType, Curve> curves;
  for (const Bucket& bucket : plan.buckets) {
    const DType dtype = model[bucket.parameters[0]].dtype;
    BucketTiming& timing = all.buckets.emplace_back();
    for (const ParameterId id : bucket.parameters) timing.size_bytes += model.size_bytes(id);
    timing.wire_bytes = timing.size_bytes / size_of(dtype) * size_of(wire_type(costs, scenario, dtype));
    if (!curves.contains(dtype)) curves.emplace(dtype, bucket_curve(costs, scenario, dtype));
    timing.done_us = curves.at(dtype)(static_cast<double>(timing.size_bytes));
    all.communication_us += timing.done_us;
    all.gradient_bytes += timing.size_bytes;
    all.wire_bytes += timing.wire_bytes;
  }
  return all;
}

RankTimeline launch_buckets(const PlayedPass& pass, BucketQueue& queue, const StepStatistics& prices, bool overlap) {
  RankTimeline timeline{pass.rank, pass.begin_us, prices};
  std::vector<BucketTiming>& buckets = timeline.statistics.buckets;
  timeline.statistics.backward_us = pass.end_us - pass.begin_us;
  queue.reset();
  for (const ParameterId id : pass.order) {
    const double now_us = pass.settled_us[id] - pass.begin_us;
    if (const auto full = queue.fill(id)) buckets[*full].ready_us = now_us;
    while (const auto index = queue.take())
      buckets[*index].launched_us = overlap ? now_us : timeline.statistics.backward_us;
  }
  return timeline;
}

/// A collective runs once the one before it is done and all ranks have launched it.
Prediction predict_step(const PlayedStep& step, BucketQueue& queue, const StepStatistics& prices, bool overlap,
                        double gather_us) {
  Prediction prediction;
  for (const PlayedPass& pass : step) prediction.ranks.push_back(launch_buckets(pass, queue, prices, overlap));
  double done_us = 0;
  for (std::size_t index = 0; index < prices.buckets.size(); ++index) {
    double start_us = done_us;
    for (RankTimeline& rank : prediction.ranks) {
      BucketTiming& bucket = rank.statistics.buckets[index];
      bucket.started_us = std::max(bucket.launched_us, done_us - rank.begin_us);
      start_us = std::max(start_us, rank.begin_us + bucket.launched_us);
    }
    done_us = start_us + prices.buckets[index].done_us;
    for (RankTimeline& rank : prediction.ranks) rank.statistics.buckets[index].done_us = done_us - rank.begin_us;
  }

  double computing_us = 0;
  double iteration_us = 0;
  for (std::size_t i = 0; i < step.size(); ++i) {
    StepStatistics& statistics = prediction.ranks[i].statistics;
    statistics.exposed_us = std::max(0.0, done_us - step[i].end_us);
    if (statistics.backward_us + statistics.exposed_us >= prediction.step_us) {
      prediction.step_us = statistics.backward_us + statistics.exposed_us;
      prediction.exposed_us = statistics.exposed_us;
    }
    computing_us += (step[i].accumulating_us + step[i].end_us) / static_cast<double>(step.size());
    iteration_us = std::max(iteration_us, step[i].accumulating_us + step[i].end_us + statistics.exposed_us + gather_us);
  }
  prediction.efficiency = iteration_us > 0 ? computing_us / iteration_us : 1;
  return prediction;
}

/// It leaves the steps in the order of that figure.
double median_of(std::vector<Prediction>& steps, double Prediction::* figure) {
  std::ranges::sort(steps, {}, figure);
  return (steps[(steps.size() - 1) / 2].*figure + steps[steps.size() / 2].*figure) / 2;
}

}  // namespace
}  // namespace detail

Prediction predict(const Trace& trace, const CostModel& model, const Scenario& scenario) {
  using namespace detail;
  const ParameterTable parameters(trace.parameters);
  ReducerOptions options = scenario.options;
  settle_plan(options, parameters);
  const Curve allreduce = allreduce_curve(model, scenario);
  const std::vector<PlayedStep> played = played_steps(trace, parameters, scenario);
  BucketQueue queue(options.plan
                        ? *options.plan
                        : make_plan(parameters, played[0][0].order, {options.first_bucket_bytes, options.bucket_bytes}),
                    parameters.size());
  const StepStatistics prices = priced(queue.plan(), parameters, model, scenario);
  const double gather_us = options.sharded ? allreduce(static_cast<double>(prices.gradient_bytes)) / 2 : 0;

  std::vector<Prediction> steps;
  steps.reserve(played.size());
  for (const PlayedStep& step : played) steps.push_back(predict_step(step, queue, prices, options.overlap, gather_us));
  Prediction result{.plan = queue.plan(), .communication_us = prices.communication_us, .gather_us = gather_us};
  result.exposed_us = median_of(steps, &Prediction::exposed_us);
  result.efficiency = median_of(steps, &Prediction::efficiency);
  result.step_us = median_of(steps, &Prediction::step_us);
  result.ranks = std::move(steps[steps.size() / 2].ranks);
  return result;
}

}  // namespace gradsync
