#include "comm/rpc/handler_threads.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace gradsync::detail::remote {

struct HandlerThreads::Shared {
  struct Task {
    int lane = 0;
    std::function<void()> work;
  };
  struct Lane {
    /// Running, or in `ready`.
    int admitted = 0;
    std::deque<Task> waiting;
  };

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
      if (Lane& lane = lanes[task.lane]; lane.waiting.empty()) {
        --lane.admitted;
      } else {
        ready.push_back(std::move(lane.waiting.front()));
        lane.waiting.pop_front();
      }
    }
    ++ended;
    one_ended.notify_all();
  }

  int most_per_lane = 0;
  std::mutex mutex;
  std::condition_variable wanted;
  std::condition_variable one_ended;
  std::map<int, Lane> lanes;
  std::deque<Task> ready;
  std::vector<std::thread> threads;
  std::size_t idle = 0;
  std::size_t ended = 0;
  bool closed = false;
};

HandlerThreads::HandlerThreads(int most_per_lane) : shared_(std::make_shared<Shared>()) {
  shared_->most_per_lane = most_per_lane;
}

void HandlerThreads::run(int lane, std::function<void()> task) {
  Shared& shared = *shared_;
  std::unique_lock lock(shared.mutex);
  if (shared.closed) return;
  Shared::Lane& its_lane = shared.lanes[lane];
  if (lane != kWideLane && its_lane.admitted >= shared.most_per_lane) {
    its_lane.waiting.push_back({lane, std::move(task)});
    return;
  }
  if (shared.ready.size() >= shared.idle) {
    shared.threads.emplace_back([own = shared_] { own->serve(); });
    ++shared.idle;
  }
  ++its_lane.admitted;
  shared.ready.push_back({lane, std::move(task)});
  lock.unlock();
  shared.wanted.notify_one();
}

void HandlerThreads::close(Clock::time_point deadline) {
  Shared& shared = *shared_;
  std::unique_lock lock(shared.mutex);
  shared.closed = true;
  const auto dropped = std::pair(std::exchange(shared.lanes, {}), std::exchange(shared.ready, {}));
  shared.wanted.notify_all();
  std::vector<std::thread> threads = std::exchange(shared.threads, {});
  const bool all = shared.one_ended.wait_until(lock, deadline, [&] { return shared.ended >= threads.size(); });
  lock.unlock();
  for (std::thread& thread : threads) all ? thread.join() : thread.detach();
}

}  // namespace gradsync::detail::remote
