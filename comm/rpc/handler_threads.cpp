#include "comm/rpc/handler_threads.hpp"

#include <pthread.h>

#include <system_error>
#include <utility>

namespace gradsync::detail::remote {

void HandlerThreads::start_thread() {
  threads_.emplace_back([self = shared_from_this()] { self->serve(); });
  ++idle_;
}

void HandlerThreads::serve() {
  pthread_setname_np(pthread_self(), "gradsync-serve");
  std::unique_lock lock(mutex_);
  for (;; ++idle_) {
    task_ready_.wait(lock, [&] { return closed_ || !ready_.empty(); });
    if (closed_) break;
    --idle_;
    Task task = std::move(ready_.front());
    ready_.pop_front();
    lock.unlock();
    std::exchange(task.work, {})();
    lock.lock();
    if (Queue& queue = queues_[task.queue]; queue.waiting.empty()) {
      --queue.admitted;
    } else {
      ready_.push_back(std::move(queue.waiting.front()));
      queue.waiting.pop_front();
    }
  }
  ++ended_;
  thread_ended_.notify_all();
}

void HandlerThreads::open() {
  const std::lock_guard lock(mutex_);
  start_thread();
}

void HandlerThreads::run(int number, std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (closed_) return;
  Queue& queue = queues_[number];
  const bool limited = number != kUnlimitedQueue;
  bool waits = limited && queue.admitted >= max_per_queue_;
  try {
    if (!waits && ready_.size() >= idle_) start_thread();
  } catch (const std::system_error& error) {
    waits = limited && queue.admitted > 0;
    // Every busy thread may be in a handler that waits for this very task.
    if (!waits && number >= kUnlimitedQueue) throw std::system_error(error.code(), "no thread could be started for it");
  }
  if (waits) return queue.waiting.push_back({number, std::move(task)});
  ready_.push_back({number, std::move(task)});
  ++queue.admitted;
  lock.unlock();
  task_ready_.notify_one();
}

void HandlerThreads::close(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::pair(std::exchange(queues_, {}), std::exchange(ready_, {}));
  task_ready_.notify_all();
  std::vector<std::thread> started = std::exchange(threads_, {});
  const bool all = thread_ended_.wait_until(lock, deadline, [&] { return ended_ >= started.size(); });
  lock.unlock();
  for (std::thread& thread : started) all ? thread.join() : thread.detach();
}

}  // namespace gradsync::detail::remote
