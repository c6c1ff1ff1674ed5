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

  void begin(const Pass& pass, Stream stream) override;
  void bucket_ready(std::size_t index) override { buckets_[index].ready = Clock::now(); }
  void bucket_launching(BucketLaunch& bucket) override;
  void end_backward(Stream stream, bool /*abandoned*/) override { lap(stream); }
  void end_pass(Stream stream) override {
    if (sync_) lap(stream);
  }

  /// Call it once the pass's operations have finished. It waits for the device to reach the end of the pass.
  StepStatistics statistics(const char* call);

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
