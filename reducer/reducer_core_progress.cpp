// What a Reducer tells other ranks that are waiting for it.
#include <fmt/core.h>

#include <algorithm>

#include "reducer/step/step_runner.hpp"

namespace gradsync::detail {

Progress ReducerCore::progress() {
  // A call that holds the mutex for longer is waiting in a collective, which the flight recorder knows about.
  std::unique_lock lock(mutex, std::defer_lock);
  if (!poll_until(Clock::now() + std::chrono::milliseconds(20), [&] { return lock.try_lock(); })) return {};

  if (phase_ == Phase::between_windows) return {step_, false, fmt::format("has not begun step {}", step_)};
  if (phase_ == Phase::between_passes || !pass_.sync) return {step_, true, "is still accumulating gradients"};
  for (const Bucket& bucket : queue_.plan().buckets) {
    const auto unmarked = [&](ParameterId id) { return !window_.settled(id) && table_[id].hooks != kUnknownHooks; };
    const auto first = std::ranges::find_if(bucket.parameters, unmarked);
    if (first == bucket.parameters.end()) continue;
    const auto more = std::ranges::count_if(bucket.parameters, unmarked) - 1;
    return {step_, true,
            fmt::format("has not marked {:.500} ready{}", table_.quoted(*first),
                        more > 0 ? fmt::format(" (and {} more)", more) : "")};
  }
  return {step_, true, "has not called `finish`"};
}

}  // namespace gradsync::detail
