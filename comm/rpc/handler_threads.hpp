#pragma once

#include <functional>
#include <memory>

#include "comm/deadline.hpp"

namespace gradsync::detail::remote {

/// Runs tasks on threads that it starts as they are needed. Each *lane* runs only so many at once, and the rest wait in
/// order. So nothing starves as long as no task waits for another of its own lane. Thread-safe.
class HandlerThreads {
 public:
  /// The one lane that has no limit.
  static constexpr int kWideLane = -1;

  explicit HandlerThreads(int most_per_lane);

  /// `task` must not throw. After `close` it is dropped.
  void run(int lane, std::function<void()> task);
  /// Drops the tasks that have not started. Threads that are still in one at `deadline` are left behind.
  void close(Clock::time_point deadline);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace gradsync::detail::remote
