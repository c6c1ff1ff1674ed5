// Where a pass's results are, and what a `Step` can be asked.
#include "comm/base/reject.hpp"
#include "reducer/step/step_runner.hpp"

namespace gradsync::detail {

Gradient ReducerCore::gradient(ParameterId id) const {
  table_.check_id("gradient", id);
  if (options_.storage == Storage::staged) {
    reject("gradient: with Storage::staged the caller holds the gradients; `Step::gradient` says where a result is");
  }
  return gradients_.home(id);
}

Allocation ReducerCore::arena() const {
  if (options_.storage == Storage::inplace) reject("arena: with Storage::inplace the caller holds the gradients");
  return gradients_.arena();
}

Allocation ReducerCore::norm_buffer() const {
  if (!norm_) reject("norm_buffer: it needs ReducerOptions::compute_norm");
  return norm_->buffer();
}

bool ReducerCore::reduced() { return pass_.sync && !outcome().skipped; }
std::int64_t ReducerCore::number() { return outcome().step.value_or(0); }
double ReducerCore::total_weight() { return outcome().total_weight; }

bool ReducerCore::used(ParameterId id) {
  table_.check_id("Step::used", id);
  if (!pass_.sync) return window_.used(id);
  if (outcome().skipped) return false;
  if (window_.used(id) || !options_.find_unused_parameters) return true;
  await_last_token();
  return used_map_ && used_map_->used_anywhere(id);
}

Gradient ReducerCore::result(ParameterId id) const {
  table_.check_id("Step::gradient", id);
  Gradient gradient = gradients_.home(id);
  if (window_.given(id) != nullptr && (options_.copy_back || !pass_.sync)) gradient.data = window_.given(id);
  return gradient;
}

void ReducerCore::synchronize() {
  backend_->synchronize(pass_.ticket);
  outcome();
}

GradientNorm ReducerCore::norm() {
  if (!norm_) reject("Step::norm: it needs ReducerOptions::compute_norm");
  synchronize();
  if (!reduced()) reject("Step::norm: this pass reduced nothing");
  return norm_->value();
}

StepStatistics ReducerCore::statistics(const char* call) {
  if (!stopwatch_) reject("{}: it needs ReducerOptions::record_timings", call);
  synchronize();
  const auto since_begin = [&](Clock::time_point when) {
    return std::chrono::duration<double, std::micro>(when - pass_.began).count();
  };
  std::vector<Timing*> timings;
  timings.reserve(stamps_.size());
  for (const Stamps& stamps : stamps_) timings.push_back(stamps.timing.get());
  backend_->read_timings(timings);
  StepStatistics statistics;
  statistics.buckets.reserve(stamps_.size());
  for (const Stamps& stamps : stamps_) {
    const BucketTiming& bucket = statistics.buckets.emplace_back(
        stamps.sizes.size_bytes, since_begin(stamps.ready), since_begin(stamps.launched),
        since_begin(stamps.timing->started), since_begin(stamps.timing->done), stamps.sizes.wire_bytes);
    statistics.communication_us += bucket.done_us - bucket.started_us;
    statistics.gradient_bytes += bucket.size_bytes;
    statistics.wire_bytes += bucket.wire_bytes;
  }

  const Wait wait = context().wait({call});
  const auto all_laps_taken = [&] {
    while (const auto lap = stopwatch_->take()) pass_.laps_us.at(pass_.laps++) = *lap;
    return pass_.laps == (pass_.sync ? 3 : 2);
  };
  if (!context().or_fail([&] { return wait.until(all_laps_taken); })) {
    wait.time_out(fmt::format("the device of rank {} has not finished the pass", context().rank), {context().rank});
  }
  statistics.backward_us = pass_.laps_us[1] - pass_.laps_us[0];
  statistics.exposed_us = pass_.sync ? std::max(0.0, pass_.laps_us[2] - pass_.laps_us[1]) : 0;
  return statistics;
}

}  // namespace gradsync::detail
