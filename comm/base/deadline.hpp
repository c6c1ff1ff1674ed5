#pragma once

#include <chrono>
#include <functional>
#include <utility>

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
  /// For how long `pause` would sleep now; 0 if it would yield.
  [[nodiscard]] Clock::duration sleep() const;

 private:
  Clock::time_point start_ = Clock::now();
};

/// Whether `ready()` came true before `deadline`.
template <class Ready>
[[nodiscard]] bool poll_until(Clock::time_point deadline, Ready ready) {
  for (const Backoff backoff; !ready(); backoff.pause()) {
    // This process may itself have been paused, so look once more before blaming anyone.
    if (Clock::now() >= deadline) return ready();
  }
  return true;
}

/// Paces a polling loop whose end leaves a GPU idle until it is noticed. It notices within about 30 us, and gives way
/// to other threads meanwhile.
class ClosePacing {
 public:
  ClosePacing() = default;
  ~ClosePacing();
  ClosePacing(const ClosePacing&) = delete;
  ClosePacing& operator=(const ClosePacing&) = delete;

  void pause();

 private:
  Clock::time_point start_ = Clock::now();
  /// The thread's own timer slack, once this has changed it.
  int slack_ns_ = -1;
};

/// Runs `call` as a `BackgroundCall`, and returns whether it ended before `deadline`. What it throws in time is
/// rethrown.
[[nodiscard]] bool run_until(Clock::time_point deadline, std::function<void()> call);

}  // namespace gradsync::detail
