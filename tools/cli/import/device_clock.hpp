#pragma once

#include <cstdint>
#include <deque>

#include "tools/cli/import/event_lookup.hpp"
#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// The host runs ahead of the device, so its times say little. This finds the device's.
class DeviceClock {
 public:
  /// Uses up the events' launches, kernels and copies, and adds NCCL's kernels to their waits.
  explicit DeviceClock(Events& events);

  [[nodiscard]] bool ticks() const { return !launched_.empty(); }
  /// When the device has done all that the host launched before `at`, or `at` if that is later.
  [[nodiscard]] double caught_up(double at) const;
  /// When the last work that `span` launched has ended. If it launched none, its input comes from the work before it.
  [[nodiscard]] double end_of(const Events::Span& span) const;

 private:
  struct Launched {
    double at = 0;
    double device_end = 0;
    /// The latest `device_end` so far.
    double busy_until = 0;
    std::uint32_t thread = 0;
  };

  /// By the time of the launch.
  std::deque<Launched> launched_;
  /// When the device had done what was launched before the profile began.
  double backlog_end_ = -kNever;
};

}  // namespace gradsync::cli
