#include "reducer/observe/step_timer.hpp"

namespace gradsync::detail {

void StepTimer::begin(const Pass& pass, Stream stream) {
  plan_ = &pass.plan;
  sync_ = pass.sync;
  if (sync_) buckets_.resize(pass.plan.buckets.size());
  began_ = Clock::now();
  laps_ = 0;
  stopwatch_->reset();
  lap(stream);
}

void StepTimer::bucket_launching(BucketLaunch& bucket) {
  BucketTimes& times = buckets_[bucket.index];
  times.launched = Clock::now();
  times.size_bytes = 0;
  for (const ParameterId id : plan_->buckets[bucket.index].parameters) times.size_bytes += table_.size_bytes(id);
  times.wire_bytes = reduction_.wire_bytes(bucket.index);
  bucket.timing = times.timing;
}

StepStatistics StepTimer::statistics(const char* call) {
  const auto buckets = std::span(buckets_).first(sync_ ? buckets_.size() : 0);
  std::vector<Timing*> timings;
  timings.reserve(buckets.size());
  for (const BucketTimes& times : buckets) timings.push_back(times.timing.get());
  context_.or_fail([&] { resolve(timings); });

  const auto since_begin = [&](Clock::time_point when) {
    return std::chrono::duration<double, std::micro>(when - began_).count();
  };
  StepStatistics statistics;
  statistics.buckets.reserve(buckets.size());
  for (const BucketTimes& times : buckets) {
    const BucketTiming& bucket = statistics.buckets.emplace_back(
        times.size_bytes, since_begin(times.ready), since_begin(times.launched), since_begin(times.timing->started),
        since_begin(times.timing->done), times.wire_bytes);
    statistics.communication_us += bucket.done_us - bucket.started_us;
    statistics.gradient_bytes += bucket.size_bytes;
    statistics.wire_bytes += bucket.wire_bytes;
  }

  const Wait wait = context_.wait({call});
  const auto all_laps_taken = [&] {
    while (const auto lap_us = stopwatch_->take()) laps_us_.at(laps_++) = *lap_us;
    return laps_ == (sync_ ? 3 : 2);
  };
  if (!context_.or_fail([&] { return wait.until(all_laps_taken); })) {
    wait.time_out(fmt::format("the device of rank {} has not finished the pass", context_.rank), {context_.rank});
  }
  statistics.backward_us = laps_us_[1] - laps_us_[0];
  statistics.exposed_us = sync_ ? std::max(0.0, laps_us_[2] - laps_us_[1]) : 0;
  return statistics;
}

}  // namespace gradsync::detail
