#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

/// When an operation started and ended, by the host's clock.
struct Timing {
  std::atomic<Clock::time_point> started;
  std::atomic<Clock::time_point> done;
  /// A backend that times with CUDA events keeps them here, with the function that turns them into the times above.
  std::shared_ptr<void> events;
  std::function<void(std::span<Timing* const>)> read_events;
};

/// Fills in `started` and `done` from CUDA events, if any. The operations must be finished, and of one backend.
inline void resolve(std::span<Timing* const> timings) {
  if (!timings.empty() && timings[0]->read_events) timings[0]->read_events(timings);
}

}  // namespace gradsync::detail
