#include "comm/base/background_call.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <utility>

#include "comm/base/per_process.hpp"

namespace gradsync::detail {
namespace {

using BackgroundJob = std::packaged_task<void()>;

class ReserveThread {
 public:
  ReserveThread() : thread_([queue = queue_] { serve(*queue); }) {}
  ~ReserveThread() {
    std::unique_lock lock(queue_->mutex);
    const bool idle = queue_->jobs.empty();
    queue_->stopping = true;
    lock.unlock();
    queue_->changed.notify_one();
    idle ? thread_.join() : thread_.detach();
  }

  void add(std::shared_ptr<BackgroundJob> job) {
    const std::lock_guard lock(queue_->mutex);
    queue_->jobs.push_back(std::move(job));
    queue_->changed.notify_one();
  }

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    /// A job stays at the front of the queue while it runs.
    std::deque<std::shared_ptr<BackgroundJob>> jobs;
    bool stopping = false;
  };

  static void serve(Queue& queue) {
    pthread_setname_np(pthread_self(), "gradsync-spare");
    std::unique_lock lock(queue.mutex);
    while (true) {
      queue.changed.wait(lock, [&] { return queue.stopping || !queue.jobs.empty(); });
      if (queue.jobs.empty()) return;
      const auto job = queue.jobs.front();
      lock.unlock();
      (*job)();
      lock.lock();
      queue.jobs.pop_front();
    }
  }

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace

BackgroundCall::BackgroundCall(std::function<void()> call) {
  // The exchange destroys what the call has captured before the result becomes ready.
  const auto job = std::make_shared<BackgroundJob>([call = std::move(call)]() mutable { std::exchange(call, {})(); });
  result_ = job->get_future();
  try {
    thread_ = std::thread([job] { (*job)(); });
  } catch (const std::system_error&) {
    if (const auto reserve = PerProcess<ReserveThread>::get()) {
      reserve->add(job);
    } else {
      result_ = {};
    }
  }
}

BackgroundCall::~BackgroundCall() {
  if (thread_.joinable()) thread_.detach();
}

bool BackgroundCall::ends_by(Clock::time_point deadline) const {
  return result_.valid() && result_.wait_until(deadline) == std::future_status::ready;
}

void BackgroundCall::join() {
  if (thread_.joinable()) thread_.join();
  result_.get();
}

std::shared_ptr<const void> keep_thread_in_reserve() { return PerProcess<ReserveThread>::get_or_make(); }

}  // namespace gradsync::detail
