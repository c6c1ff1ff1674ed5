#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::remote {

/// Runs tasks on threads that it starts as they are needed. Each *queue* runs only so many at once, and the rest wait
/// in order. So nothing starves as long as no task waits for another of its own queue. A user's handler runs in the
/// queue whose number is its depth. Thread-safe.
class HandlerThreads : public std::enable_shared_from_this<HandlerThreads> {
 public:
  /// The one queue that has no limit.
  static constexpr int kUnlimitedQueue = -1;
  /// For the library's own handlers that never wait for another call.
  static constexpr int kInternalQueue = -2;
  static constexpr int kDisposalQueue = -3;

  explicit HandlerThreads(int max_per_queue) : max_per_queue_(max_per_queue) {}

  /// Starts the first thread, or throws.
  void open();
  /// Runs `task`, which must not throw, in the queue with that number. After `close` it is dropped. If the system has
  /// no thread to give, the task waits for a busy one where that cannot deadlock, and otherwise this throws. It never
  /// does for the quick and the disposal queue.
  void run(int number, std::function<void()> task);
  /// Drops the tasks that have not started. Threads that are still in one at `deadline` are left behind.
  void close(Clock::time_point deadline);

 private:
  struct Task {
    int queue = 0;
    std::function<void()> work;
  };
  struct Queue {
    /// Running, or in `ready`.
    int admitted = 0;
    std::deque<Task> waiting;
  };

  void start_thread();
  void serve();

  const int max_per_queue_;
  std::mutex mutex_;
  std::condition_variable task_ready_;
  std::condition_variable thread_ended_;
  std::map<int, Queue> queues_;
  std::deque<Task> ready_;
  std::vector<std::thread> threads_;
  std::size_t idle_ = 0;
  std::size_t ended_ = 0;
  bool closed_ = false;
};

}  // namespace gradsync::detail::remote
