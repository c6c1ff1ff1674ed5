#pragma once

#include <functional>
#include <future>
#include <memory>
#include <thread>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

/// Runs a call that cannot be interrupted on its own thread, which is detached if the call hangs. The call must
/// therefore own everything it uses. If no thread can be started, as under a cgroup's limit, the call is queued on the
/// reserve thread, so that shutting down and aborting still work and do not throw.
class BackgroundCall {
 public:
  explicit BackgroundCall(std::function<void()> call);
  /// Detaches the thread unless it has been joined.
  ~BackgroundCall();

  /// Waits until the call ends or `deadline` passes, and returns whether the call has ended.
  [[nodiscard]] bool ends_by(Clock::time_point deadline) const;
  /// Waits for the call to end and to release what it owns, and rethrows what it threw.
  void join();

 private:
  /// This future is invalid if neither a new thread nor the reserve thread was available.
  std::future<void> result_;
  std::thread thread_;
};

/// Keeps an idle reserve thread alive while the result is held. Throws `std::system_error` if it cannot start.
[[nodiscard]] std::shared_ptr<const void> keep_thread_in_reserve();

}  // namespace gradsync::detail
