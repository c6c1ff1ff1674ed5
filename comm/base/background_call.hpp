#pragma once

#include <functional>
#include <future>
#include <memory>
#include <thread>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

/// A call that cannot be interrupted, on a thread that can be left behind. So the call must own everything it uses.
///
/// If the process can start no more threads, as under a cgroup's limit, the call takes its turn on the reserve thread.
/// Shutting down and aborting therefore still work, and neither throws.
class BackgroundCall {
 public:
  explicit BackgroundCall(std::function<void()> call);
  /// Leaves the call behind unless it has been joined.
  ~BackgroundCall();

  /// Waits for the call to end, and returns whether it has.
  [[nodiscard]] bool ends_by(Clock::time_point deadline) const;
  /// Waits for the call to end and to release what it owns, and rethrows what it threw.
  void join();

 private:
  /// Not valid if there was no thread to run on.
  std::future<void> result_;
  std::thread thread_;
};

/// The process has a reserve thread for as long as the result is held. Throws `std::system_error` if it cannot start.
[[nodiscard]] std::shared_ptr<const void> keep_thread_in_reserve();

}  // namespace gradsync::detail
