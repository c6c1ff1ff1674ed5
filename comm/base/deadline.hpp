#pragma once

#include <chrono>
#include <functional>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

using Timeout = std::chrono::milliseconds;

/// How long cleaning up after a failure may take, and how long a thread may overrun its deadline before it is taken to
/// be stuck in a vendor's library.
inline constexpr std::chrono::seconds kGrace{3};
/// How long asking the other ranks who is at fault may delay an error.
inline constexpr std::chrono::seconds kLongestInquiry{10};

inline double seconds(Timeout duration) { return std::chrono::duration<double>(duration).count(); }

/// Rejects a timeout that is not positive, and shortens one that would overflow the clock.
Timeout checked_timeout(Timeout timeout);

/// Paces a polling loop. It yields at first, so that a short wait ends promptly, and then sleeps for a small part of
/// the time waited so far, so that a long one leaves the core to the backward pass.
class Backoff {
 public:
  void pause() const;
  /// Returns how long `pause` would sleep now, or 0 if it would only yield.
  [[nodiscard]] Clock::duration sleep() const;

 private:
  Clock::time_point start_ = Clock::now();
};

/// Polls `ready()`, and returns whether it became true before `deadline`.
template <class Ready>
[[nodiscard]] bool poll_until(Clock::time_point deadline, Ready ready) {
  for (const Backoff backoff; !ready(); backoff.pause()) {
    // This thread may have been descheduled since the last poll, so poll once more before reporting a timeout.
    if (Clock::now() >= deadline) return ready();
  }
  return true;
}

/// Paces a polling loop in which any delay in noticing the end leaves a GPU idle. It yields or sleeps so briefly that
/// the end is noticed within about 30 us.
class LowLatencyBackoff {
 public:
  LowLatencyBackoff() = default;
  ~LowLatencyBackoff();
  LowLatencyBackoff(const LowLatencyBackoff&) = delete;
  LowLatencyBackoff& operator=(const LowLatencyBackoff&) = delete;

  void pause();

 private:
  Clock::time_point start_ = Clock::now();
  /// The thread's original timer slack, which the destructor restores. It is -1 until `pause` changes the slack.
  int slack_ns_ = -1;
};

/// Runs `call` as a `BackgroundCall`. Returns false if it has not ended by `deadline`, and rethrows what it threw.
[[nodiscard]] bool run_until(Clock::time_point deadline, std::function<void()> call);

}  // namespace gradsync::detail
