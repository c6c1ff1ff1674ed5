// Predicts step times by simulation. Each rank's recorded hooks go through the Reducer's own `BucketQueue`, which gives
// each bucket's launch time. A bucket's collective starts once every rank has launched it and the previous one is done,
// and lasts as long as the cost model says. The prediction is the median over the trace's steps.
#include <algorithm>
#include <map>

#include "reducer/buckets/bucket_queue.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/tuning/cost.hpp"
#include "reducer/tuning/played_steps.hpp"

namespace gradsync {
namespace detail {
namespace {

/// Returns the sizes of a plan's buckets, with the duration of each one's collective in `done_us`.
StepStatistics bucket_costs(const Plan& plan, const ParameterTable& parameters, const CostModel& costs,
                            const Scenario& scenario) {
  StepStatistics all;
  std::map<DType, Curve> curves;
  for (const Bucket& bucket : plan.buckets) {
    const DType dtype = parameters[bucket.parameters[0]].dtype;
    BucketTiming& timing = all.buckets.emplace_back();
    for (const ParameterId id : bucket.parameters) timing.size_bytes += parameters.size_bytes(id);
    timing.wire_bytes = timing.size_bytes / size_of(dtype) * size_of(wire_type(costs, scenario, dtype));
    if (!curves.contains(dtype)) curves.emplace(dtype, bucket_curve(costs, scenario, dtype));
    timing.done_us = curves.at(dtype)(static_cast<double>(timing.size_bytes));
    all.communication_us += timing.done_us;
    all.gradient_bytes += timing.size_bytes;
    all.wire_bytes += timing.wire_bytes;
  }
  return all;
}

/// Returns the time of the sparse rows at their most, with none in common. Gathering them sends half as much as an
/// allreduce of all would.
double sparse_rows_us(const ParameterTable& parameters, const Curve& allreduce, int ranks) {
  double total_us = 0;
  for (const Parameter& parameter : parameters.parameters()) {
    if (parameter.sparse_rows == 0) continue;
    const auto table_rows = static_cast<double>(parameter.shape[0]);
    const double rows = std::min(table_rows, static_cast<double>(parameter.sparse_rows) * ranks / 2);
    total_us += allreduce(rows / table_rows * static_cast<double>(element_count(parameter) * size_of(parameter.dtype)));
  }
  return total_us;
}

RankTimeline launch_buckets(const PlayedPass& pass, BucketQueue& queue, const StepStatistics& costs, bool overlap) {
  RankTimeline timeline{pass.rank, pass.begin_us, costs};
  std::vector<BucketTiming>& buckets = timeline.statistics.buckets;
  timeline.statistics.backward_us = pass.end_us - pass.begin_us;
  queue.reset();
  for (const ParameterId id : pass.order) {
    const double now_us = pass.ready_us[id] - pass.begin_us;
    if (const auto full = queue.fill(id)) buckets[*full].ready_us = now_us;
    while (const auto index = queue.take())
      buckets[*index].launched_us = overlap ? now_us : timeline.statistics.backward_us;
  }
  return timeline;
}

Prediction predict_step(const PlayedStep& step, BucketQueue& queue, const StepStatistics& costs, bool overlap,
                        double sparse_us, double gather_us) {
  Prediction prediction;
  for (const PlayedPass& pass : step) prediction.ranks.push_back(launch_buckets(pass, queue, costs, overlap));
  double done_us = 0;
  for (std::size_t index = 0; index < costs.buckets.size(); ++index) {
    double start_us = done_us;
    for (RankTimeline& rank : prediction.ranks) {
      BucketTiming& bucket = rank.statistics.buckets[index];
      bucket.started_us = std::max(bucket.launched_us, done_us - rank.begin_us);
      start_us = std::max(start_us, rank.begin_us + bucket.launched_us);
    }
    done_us = start_us + costs.buckets[index].done_us;
    for (RankTimeline& rank : prediction.ranks) rank.statistics.buckets[index].done_us = done_us - rank.begin_us;
  }

  if (sparse_us > 0) done_us = std::max(done_us, std::ranges::max(step, {}, &PlayedPass::end_us).end_us) + sparse_us;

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

/// Sorts `steps` by `field`, and returns the median.
double median_of(std::vector<Prediction>& steps, double Prediction::* field) {
  std::ranges::sort(steps, {}, field);
  return (steps[(steps.size() - 1) / 2].*field + steps[steps.size() / 2].*field) / 2;
}

}  // namespace
}  // namespace detail

Prediction predict(const Trace& trace, const CostModel& cost_model, const Scenario& scenario) {
  using namespace detail;
  const ParameterTable parameters(trace.parameters);
  ReducerOptions options = scenario.options;
  load_plan(options, parameters);
  const Curve allreduce = allreduce_curve(cost_model, scenario);
  const std::vector<PlayedStep> played = played_steps(trace, parameters, scenario);
  BucketQueue queue(options.plan ? *options.plan : make_plan(parameters, played[0][0].order, BucketLimits::of(options)),
                    parameters.size());
  const StepStatistics costs = bucket_costs(queue.plan(), parameters, cost_model, scenario);
  const double gather_us = options.sharded ? allreduce(static_cast<double>(costs.gradient_bytes)) / 2 : 0;
  const double sparse_us = sparse_rows_us(parameters, allreduce, scenario.ranks);

  std::vector<Prediction> steps;
  steps.reserve(played.size());
  for (const PlayedStep& step : played)
    steps.push_back(predict_step(step, queue, costs, options.overlap, sparse_us, gather_us));
  Prediction result{
      .plan = queue.plan(), .communication_us = costs.communication_us + sparse_us, .gather_us = gather_us};
  result.exposed_us = median_of(steps, &Prediction::exposed_us);
  result.efficiency = median_of(steps, &Prediction::efficiency);
  result.step_us = median_of(steps, &Prediction::step_us);
  result.ranks = std::move(steps[steps.size() / 2].ranks);
  return result;
}

}  // namespace gradsync
