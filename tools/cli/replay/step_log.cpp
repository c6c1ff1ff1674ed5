#include "tools/cli/replay/step_log.hpp"

#include <algorithm>
#include <fstream>
#include <limits>
#include <map>

namespace gradsync::cli {
namespace {

constexpr std::size_t kMaxSteps = 32;

double microseconds_of(std::chrono::steady_clock::time_point time) {
  return std::chrono::duration<double, std::micro>(time.time_since_epoch()).count();
}

double machine_number() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return static_cast<double>(std::hash<std::string>()(boot) >> 12);
}

void for_each_time(auto& timeline, auto visit) {
  for (auto* time : {&timeline.begin_us, &timeline.statistics.backward_us, &timeline.statistics.exposed_us})
    visit(*time);
  for (auto& bucket : timeline.statistics.buckets) {
    for (auto* time : {&bucket.ready_us, &bucket.launched_us, &bucket.started_us, &bucket.done_us}) visit(*time);
  }
}

std::vector<double> allgather(const std::vector<double>& own, const ProcessGroup& group, const Memory& memory) {
  std::vector<double> all(own.size() * static_cast<std::size_t>(group.size()));
  const auto device_buffer = memory.allocate(all.size() * sizeof(double));
  double* mine = reinterpret_cast<double*>(device_buffer.get()) + (static_cast<std::size_t>(group.rank()) * own.size());
  memory.copy(mine, own.data(), own.size() * sizeof(double));
  group
      .allgather(Buffer{mine, own.size(), DType::f64, group.device()},
                 Buffer{device_buffer.get(), all.size(), DType::f64, group.device()})
      .synchronize();
  memory.copy(all.data(), device_buffer.get(), all.size() * sizeof(double));
  memory.wait();
  return all;
}

}  // namespace

void StepLog::record(std::uint64_t number, Plan plan, std::chrono::steady_clock::time_point began,
                     StepStatistics statistics) {
  statistics.buckets.resize(plan.buckets.size());
  steps_.push_back({number, std::move(plan), {{0, microseconds_of(began), std::move(statistics)}}});
  if (steps_.size() > kMaxSteps) steps_.pop_front();
}

std::vector<MeasuredStep> StepLog::gather(const ProcessGroup& group, const Memory& memory) const {
  // The first barrier lets the ranks reach the second together.
  group.barrier();
  group.barrier();
  std::vector<double> own{microseconds_of(std::chrono::steady_clock::now()), machine_number()};
  for (const MeasuredStep& step : steps_) for_each_time(step.ranks[0], [&](double time) { own.push_back(time); });
  const std::vector<double> all = allgather(own, group, memory);

  std::vector<MeasuredStep> steps;
  steps.reserve(steps_.size());
  for (const MeasuredStep& step : steps_) steps.push_back({step.number, step.plan});
  std::map<double, double> barrier_us_by_machine;
  double origin_us = std::numeric_limits<double>::infinity();
  auto next = all.begin();
  for (int rank = 0; rank < group.size(); ++rank) {
    const double barrier_us = barrier_us_by_machine.try_emplace(next[1], next[0]).first->second;
    next += 2;
    for (std::size_t i = 0; i < steps.size(); ++i) {
      RankTimeline& timeline = steps[i].ranks.emplace_back(steps_[i].ranks[0]);
      for_each_time(timeline, [&](double& time) { time = *next++; });
      timeline.rank = rank;
      timeline.begin_us -= barrier_us;
      origin_us = std::min(origin_us, timeline.begin_us);
    }
  }
  for (MeasuredStep& step : steps) {
    for (RankTimeline& timeline : step.ranks) timeline.begin_us -= origin_us;
  }
  return steps;
}

}  // namespace gradsync::cli
