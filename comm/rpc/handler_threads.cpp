#include "comm/rpc/handler_threads.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace gradsync::detail::remote {

struct HandlerThreads::Shared : std::enable_shared_from_this<Shared> {
  struct Task {
    int queue = 0;
    std::function<void()> work;
  };
  struct Queue {
    /// Running, or in `ready`.
    int admitted = 0;
    std::deque<Task> waiting;
  };

  void start_thread() {
    threads.emplace_back([self = shared_from_this()] { self->serve(); });
    ++idle;
  }

  void serve() {
    pthread_setname_np(pthread_self(), "gradsync-serve");
    std::unique_lock lock(mutex);
    for (;; ++idle) {
      wanted.wait(lock, [&] { return closed || !ready.empty(); });
      if (closed) break;
      --idle;
      Task task = std::move(ready.front());
      ready.pop_front();
      lock.unlock();
      std::exchange(task.work, {})();
      lock.lock();
      if (Queue& queue = queues[task.queue]; queue.waiting.empty()) {
        --queue.admitted;
      } else {
        ready.push_back(std::move(queue.waiting.front()));
        queue.waiting.pop_front();
      }
    }
    ++ended;
    one_ended.notify_all();
  }

  int most_per_queue = 0;
  std::mutex mutex;
  std::condition_variable wanted;
  std::condition_variable one_ended;
  std::map<int, Queue> queues;
  std::deque<Task> ready;
  std::vector<std::thread> threads;
  std::size_t idle = 0;
  std::size_t ended = 0;
  bool closed = false;
};

HandlerThreads::HandlerThreads(int most_per_queue) : shared_(std::make_shared<Shared>()) {
  shared_->most_per_queue = most_per_queue;
}

void HandlerThreads::open() {
  const std::lock_guard lock(shared_->mutex);
  shared_->start_thread();
}

void HandlerThreads::run(int number, std::function<void()> task) {
  Shared& shared = *shared_;
  std::unique_lock lock(shared.mutex);
  if (shared.closed) return;
  Shared::Queue& queue = shared.queues[number];
  const bool limited = number != kUnlimitedQueue;
  bool waits = limited && queue.admitted >= shared.most_per_queue;
  try {
    if (!waits && shared.ready.size() >= shared.idle) shared.start_thread();
  } catch (const std::system_error& error) {
    waits = limited && queue.admitted > 0;
    // Every busy thread may be in a handler that waits for this very task.
    if (!waits && number >= kUnlimitedQueue) throw std::system_error(error.code(), "no thread could be started for it");
  }
  if (waits) return queue.waiting.push_back({number, std::move(task)});
  shared.ready.push_back({number, std::move(task)});
  ++queue.admitted;
  lock.unlock();
  shared.wanted.notify_one();
}

void HandlerThreads::close(Clock::time_point deadline) {
  Shared& shared = *shared_;
  std::unique_lock lock(shared.mutex);
  shared.closed = true;
  const auto dropped = std::pair(std::exchange(shared.queues, {}), std::exchange(shared.ready, {}));
  shared.wanted.notify_all();
  std::vector<std::thread> threads = std::exchange(shared.threads, {});
  const bool all = shared.one_ended.wait_until(lock, deadline, [&] { return shared.ended >= threads.size(); });
  lock.unlock();
  for (std::thread& thread : threads) all ? thread.join() : thread.detach();
}

}  // namespace gradsync::detail::remote
