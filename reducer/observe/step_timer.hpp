#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/device/stopwatch.hpp"
#include "reducer/step/step_observer.hpp"

namespace gradsync::detail {

/// Gathers the `StepStatistics` of the current pass, for `record_timings`.
class StepTimer final : public StepObserver {
 public:
  /// The arguments must outlive it.
  StepTimer(const Context& context, const ParameterTable& table, const BucketReduction& reduction)
      : context_(context), table_(table), reduction_(reduction), stopwatch_(Stopwatch::on(context.device)) {}

  void begin(const Pass& pass, Stream stream) override {
    plan_ = &pass.plan;
    sync_ = pass.sync;
    if (sync_) buckets_.resize(pass.plan.buckets.size());
    began_ = Clock::now();
    laps_ = 0;
    stopwatch_->reset();
    lap(stream);
  }

  void bucket_ready(std::size_t index) override { buckets_[index].ready = Clock::now(); }

  void bucket_launching(BucketLaunch& bucket) override {
    BucketTimes& times = buckets_[bucket.index];
    times.launched = Clock::now();
    times.size_bytes = 0;
    for (const ParameterId id : plan_->buckets[bucket.index].parameters) times.size_bytes += table_.size_bytes(id);
    times.wire_bytes = reduction_.wire_bytes(bucket.index);
    bucket.timing = times.timing;
  }

  void end_backward(Stream stream, bool /*abandoned*/) override { lap(stream); }
  void end_pass(Stream stream) override {
    if (sync_) lap(stream);
  }

  /// Call it once the pass's operations have finished. It waits for the device to reach the end of the pass.
  StepStatistics statistics(const char* call) {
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

 private:
  struct BucketTimes {
    std::size_t size_bytes = 0;
    std::size_t wire_bytes = 0;
    Clock::time_point ready{};
    Clock::time_point launched{};
    std::shared_ptr<Timing> timing = std::make_shared<Timing>();
  };

  void lap(Stream stream) {
    context_.or_fail([&] { stopwatch_->lap(stream); });
  }

  const Context& context_;
  const ParameterTable& table_;
  const BucketReduction& reduction_;
  std::unique_ptr<Stopwatch> stopwatch_;
  const Plan* plan_ = nullptr;
  bool sync_ = false;
  Clock::time_point began_;
  /// The times of the buckets of the last synchronised pass.
  std::vector<BucketTimes> buckets_;
  /// The stopwatch readings so far: at `begin`, at the call of `finish`, and at its end.
  std::array<double, 3> laps_us_{};
  std::size_t laps_ = 0;
};

}  // namespace gradsync::detail
