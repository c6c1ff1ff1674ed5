#pragma once

#include <functional>
#include <memory>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::remote {

/// Runs tasks on threads that it starts as they are needed. Each *queue* runs only so many at once, and the rest wait
/// in order. So nothing starves as long as no task waits for another of its own queue. A user's handler runs in the
/// queue whose number is its depth. Thread-safe.
class HandlerThreads {
 public:
  /// The one queue that has no limit.
  static constexpr int kUnlimitedQueue = -1;
  /// For the library's own handlers that never wait for another call.
  static constexpr int kQuickQueue = -2;
  static constexpr int kDisposalQueue = -3;

  explicit HandlerThreads(int most_per_queue);

  /// Starts the first thread, or throws.
  void open();
  /// Runs `task`, which must not throw, in the queue with that number. After `close` it is dropped. If the system has
  /// no thread to give, the task waits for a busy one where that cannot deadlock, and otherwise this throws. It never
  /// does for the quick and the disposal queue.
  void run(int number, std::function<void()> task);
  /// Drops the tasks that have not started. Threads that are still in one at `deadline` are left behind.
  void close(Clock::time_point deadline);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace gradsync::detail::remote
