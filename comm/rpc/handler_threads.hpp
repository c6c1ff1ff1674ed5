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

/// The thread pool for handlers, which grows on demand. Each *queue* runs a limited number of tasks at once, and the
/// rest wait in order, so nothing starves unless a task waits for another in the same queue. A user's handler runs in
/// the queue whose number is its nesting depth. Thread-safe.
class HandlerThreads : public std::enable_shared_from_this<HandlerThreads> {
 public:
  /// The queue for internal handlers that may wait for other calls. It alone has no limit.
  static constexpr int kUnlimitedQueue = -1;
  /// The queue for internal handlers that never wait for another call.
  static constexpr int kInternalQueue = -2;
  static constexpr int kDisposalQueue = -3;

  explicit HandlerThreads(int max_per_queue) : max_per_queue_(max_per_queue) {}

  /// Starts the first thread, or throws.
  void open();
  /// Runs `task`, which must not throw, in queue `number`; after `close` it drops the task. If no thread can be
  /// started, the task waits for a busy one where that cannot deadlock, and otherwise `run` throws. It never throws for
  /// `kInternalQueue` or `kDisposalQueue`.
  void run(int number, std::function<void()> task);
  /// Drops the tasks that have not started, and joins the threads, or detaches them if any is still busy at `deadline`.
  void close(Clock::time_point deadline);

 private:
  struct Task {
    int queue = 0;
    std::function<void()> work;
  };
  struct Queue {
    /// How many of the queue's tasks are running or in `ready_`.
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
