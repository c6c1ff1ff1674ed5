#pragma once

#include <cstdint>
#include <deque>

#include "tools/cli/import/event_lookup.hpp"
#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// Translates host times into GPU times. The host runs ahead of the GPU, so a hook's own timestamp does not say when
/// its gradient was ready. The profile links each kernel to its launch call by a correlation id. So an operator ends on
/// the GPU when the last kernel that it launched ends, and a host time maps to the moment when the GPU has finished
/// everything launched before it, including work left over from before the profile began.
class DeviceClock {
 public:
  /// Consumes `events.launches` and `device_work`, and adds NCCL's kernels to `broadcast_waits` and `allreduce_ends`.
  explicit DeviceClock(Events& events);

  [[nodiscard]] bool has_device_times() const { return !launched_.empty(); }
  /// When the device has done all that the host launched before `at`, or `at` if that is later.
  [[nodiscard]] double caught_up(double at) const;
  /// When the last GPU work launched inside `span` ended. If there was none, this is `caught_up(span.end)`.
  [[nodiscard]] double end_of(const Events::Span& span) const;

 private:
  struct Launched {
    double at = 0;
    double device_end = 0;
    /// The latest `device_end` so far.
    double busy_until = 0;
    std::uint32_t thread = 0;
  };

  /// Sorted by launch time.
  std::deque<Launched> launched_;
  /// When the device had done what was launched before the profile began.
  double backlog_end_ = -kNever;
};

}  // namespace gradsync::cli
