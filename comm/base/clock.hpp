#pragma once

#include <chrono>
#include <memory>

namespace gradsync::detail {

/// The clock of all deadlines. It is `steady_clock` without the time for which the process was stopped, so that a job
/// that a scheduler suspends and resumes does not time out.
struct Clock {
  // NOLINTBEGIN(readability-identifier-naming): the standard's names
  using duration = std::chrono::steady_clock::duration;
  using rep = duration::rep;
  using period = duration::period;
  using time_point = std::chrono::time_point<Clock>;
  /// False, so that the standard library's waits look at the clock again before they report a timeout.
  static constexpr bool is_steady = false;
  // NOLINTEND(readability-identifier-naming)

  static time_point now() noexcept;
};

/// `Clock` leaves out suspensions only while the result is held. Throws `std::system_error` if no thread can start.
[[nodiscard]] std::shared_ptr<const void> watch_for_stops();

}  // namespace gradsync::detail
