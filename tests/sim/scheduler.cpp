#include "tests/sim/scheduler.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "tests/sim/state.hpp"

namespace gradsync::sim {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

struct Queue {
  struct Task {
    Step step;
    Point after;
    /// Further dependencies. They are kept apart from `after`, so that a task with only one allocates nothing.
    std::vector<Point> also_after;
    Clock::time_point due;
    Clock::time_point retry{};
    microseconds backoff{};
  };

  int device = 0;
  bool blocking = false;
  int priority = 0;
  bool destroyed = false;
  /// The longest delay of this stream's tasks. It is random, so that some streams run promptly and others late.
  std::uint64_t max_delay_us = std::array<std::uint64_t, 3>{1, 300, 5000}.at(draw(3));
  std::deque<Task> tasks{};
  std::uint64_t ended = 0;
  /// The host is waiting for the first `wanted` tasks, so they run without their delay.
  std::uint64_t wanted = 0;
  /// At the time `hurry_at`, `wanted` is raised to `hurry_up_to`. See `hurry_soon`.
  std::uint64_t hurry_up_to = 0;
  Clock::time_point hurry_at{};
};

namespace {

/// While tasks keep arriving, the scheduler polls at this interval, so that enqueueing does not have to wake it.
constexpr microseconds kTick(200);
constexpr std::chrono::milliseconds kTicksFor(100);

constexpr microseconds kShortestRetry(30);
constexpr microseconds kLongestRetry(1000);

/// Whether the running step has called `note_progress`. Only the scheduler's thread uses this.
bool step_made_progress = false;

class Scheduler {
 public:
  /// The scheduler is never destroyed, so that it can be used while the process exits.
  static Scheduler& get() {
    static auto* const scheduler = new Scheduler;
    return *scheduler;
  }

  // The caller must hold `mutex` for every method below except `run`.

  std::shared_ptr<Queue> add(bool blocking, int priority = 0) {
    return queues_.emplace_back(new Queue{current_device(), blocking, priority});
  }

  std::shared_ptr<Queue> find(cudaStream_t stream) {
    const auto device = static_cast<std::size_t>(current_device());
    if (stream == nullptr || stream == cudaStreamLegacy) {
      if (!defaults_.at(device)) defaults_.at(device) = add(false);
      return defaults_.at(device);
    }
    if (stream == cudaStreamPerThread) {
      thread_local std::array<std::weak_ptr<Queue>, kDevices> own;
      if (own.at(device).expired()) own.at(device) = add(true);
      return own.at(device).lock();
    }
    for (const auto& queue : queues_) {
      if (static_cast<void*>(queue.get()) == stream && !queue->destroyed) return queue;
    }
    misuse("a stream was used that does not exist");
  }

  static bool is_full(const Queue& queue) { return std::ssize(queue.tasks) >= launch_queue_depth; }
  bool is_stalled(int device) const { return stalled_.at(static_cast<std::size_t>(device)); }

  void await_room(const std::shared_ptr<Queue>& queue, std::unique_lock<std::mutex>& lock) {
    task_ended.wait(lock, [&] { return !is_stalled(queue->device); });
    if (!is_full(*queue)) return;
    stalled_.at(static_cast<std::size_t>(queue->device)) = true;
    while (is_full(*queue)) {
      want({queue, queue->ended + 1});
      task_ended.wait(lock);
    }
    stalled_.at(static_cast<std::size_t>(queue->device)) = false;
    task_ended.notify_all();
  }

  Point enqueue(const std::shared_ptr<Queue>& queue, Step step, const Point& after, std::vector<Point> also_after) {
    last_enqueued_ = Clock::now();
    const auto& legacy = defaults_.at(static_cast<std::size_t>(queue->device));
    for (const auto& other : queues_) {
      const bool tied = (queue == legacy && other->blocking) || (queue->blocking && other == legacy);
      if (tied && other->device == queue->device && !other->tasks.empty()) also_after.push_back(end_of(other));
    }
    const auto due = last_enqueued_ + microseconds(draw(queue->max_delay_us));
    queue->tasks.push_back({std::move(step), after, std::move(also_after), due});
    if (!std::exchange(ticking_, true)) wake_up_.notify_one();
    return end_of(queue);
  }

  static Point end_of(const std::shared_ptr<Queue>& queue) { return {queue, queue->ended + queue->tasks.size()}; }
  static bool passed(const Point& point) { return !point.queue || point.queue->ended >= point.tasks; }

  void want(const Point& point) {
    if (passed(point) || point.queue->wanted >= point.tasks) return;
    point.queue->wanted = point.tasks;
    hurried_ = true;
    wake_up_.notify_one();
  }

  std::vector<Point> ends_on(int device) const {
    std::vector<Point> ends;
    for (const auto& queue : queues_) {
      if (queue->device == device) ends.push_back(end_of(queue));
    }
    return ends;
  }

  std::mutex mutex;
  std::condition_variable task_ended;

 private:
  Scheduler() {
    std::thread([this] { run(); }).detach();
  }

  /// Returns the streams whose first task may run now. Lowers `wake` to the earliest time at which a task may run.
  std::vector<std::shared_ptr<Queue>> runnable(Clock::time_point& wake) {
    std::erase_if(queues_, [](const auto& queue) { return queue->destroyed && queue->tasks.empty(); });
    std::vector<std::shared_ptr<Queue>> found;
    const auto now = Clock::now();
    for (const auto& queue : queues_) {
      if (queue->tasks.empty()) continue;
      const Queue::Task& task = queue->tasks.front();
      if (queue->hurry_up_to > queue->wanted) {
        if (queue->hurry_at <= now) queue->wanted = queue->hurry_up_to;
        wake = std::min(wake, queue->hurry_at);
      }
      const bool wanted = queue->wanted > queue->ended;
      if (wanted) {
        want(task.after);
        for (const Point& point : task.also_after) want(point);
      }
      if (!passed(task.after) || !std::ranges::all_of(task.also_after, passed)) continue;
      const auto start = wanted ? task.retry : std::max(task.due, task.retry);
      wake = std::min(wake, start);
      if (start <= now) found.push_back(queue);
    }
    return found;
  }

  [[noreturn]] void run() {
    std::unique_lock lock(mutex);
    while (true) {
      const auto now = Clock::now();
      ticking_ = now < last_enqueued_ + kTicksFor;
      auto wake = ticking_ ? now + kTick : now + std::chrono::hours(1);
      hurried_ = false;
      const auto candidates = runnable(wake);
      if (candidates.empty()) {
        if (!hurried_) wake_up_.wait_until(lock, wake);
        continue;
      }
      Queue& queue = *candidates[draw(candidates.size())];
      Queue::Task& task = queue.tasks.front();
      lock.unlock();
      step_made_progress = false;
      const bool finished = !task.step || task.step();
      if (finished) task.step = nullptr;
      lock.lock();
      if (finished) {
        queue.tasks.pop_front();
        ++queue.ended;
        task_ended.notify_all();
      } else {
        // A task that makes no progress is retried less and less often, which frees the cores for the ranks it waits
        // for.
        task.backoff =
            std::clamp(step_made_progress ? microseconds(0) : task.backoff * 5 / 4, kShortestRetry, kLongestRetry);
        task.retry = Clock::now() + task.backoff;
      }
    }
  }

  std::vector<std::shared_ptr<Queue>> queues_;
  std::array<std::shared_ptr<Queue>, kDevices> defaults_;
  std::condition_variable wake_up_;
  bool hurried_ = false;
  Clock::time_point last_enqueued_;
  bool ticking_ = false;
  /// For each device, whether a thread is blocked on a full launch queue.
  std::array<bool, kDevices> stalled_{};
};

template <class Call>
auto locked(Call call) {
  Scheduler& scheduler = Scheduler::get();
  const std::lock_guard lock(scheduler.mutex);
  return call(scheduler);
}

Point enqueue_when_room(cudaStream_t stream, Step step, const Point& after, std::vector<Point> also_after) {
  Scheduler& scheduler = Scheduler::get();
  std::unique_lock lock(scheduler.mutex);
  const auto queue = scheduler.find(stream);
  scheduler.await_room(queue, lock);
  return scheduler.enqueue(queue, std::move(step), after, std::move(also_after));
}

}  // namespace

void note_progress() { step_made_progress = true; }

cudaStream_t create_stream(bool blocking, int priority) {
  return locked([&](Scheduler& s) { return reinterpret_cast<cudaStream_t>(s.add(blocking, priority).get()); });
}

void destroy_stream(cudaStream_t stream) {
  locked([&](Scheduler& s) { s.find(stream)->destroyed = true; });
}

int device_of(cudaStream_t stream) {
  return locked([&](Scheduler& s) { return s.find(stream)->device; });
}

int priority_of(cudaStream_t stream) {
  return locked([&](Scheduler& s) { return s.find(stream)->priority; });
}

Point enqueue(cudaStream_t stream, Step step, const Point& after) {
  return enqueue_when_room(stream, std::move(step), after, {});
}

Point enqueue_after_all(cudaStream_t stream, Step step, std::vector<Point> after) {
  return enqueue_when_room(stream, std::move(step), {}, std::move(after));
}

bool has_room(cudaStream_t stream) {
  return locked([&](Scheduler& s) {
    const auto queue = s.find(stream);
    return !Scheduler::is_full(*queue) && !s.is_stalled(queue->device);
  });
}

void enter_driver() {
  Scheduler& scheduler = Scheduler::get();
  std::unique_lock lock(scheduler.mutex);
  scheduler.task_ended.wait(lock, [&] { return !scheduler.is_stalled(current_device()); });
}

Point end_of(cudaStream_t stream) {
  return locked([&](Scheduler& s) { return Scheduler::end_of(s.find(stream)); });
}

bool reached(const Point& point) {
  return locked([&](Scheduler& s) {
    s.want(point);
    return Scheduler::passed(point);
  });
}

void await(const Point& point) {
  Scheduler& scheduler = Scheduler::get();
  std::unique_lock lock(scheduler.mutex);
  scheduler.want(point);
  scheduler.task_ended.wait(lock, [&] { return Scheduler::passed(point); });
}

void hurry_soon(const Point& point) {
  locked([&](Scheduler&) {
    Queue& queue = *point.queue;
    if (queue.hurry_up_to <= std::max(queue.wanted, queue.ended)) {
      queue.hurry_at = Clock::now() + microseconds(draw(kTick.count()));
    }
    queue.hurry_up_to = std::max(queue.hurry_up_to, point.tasks);
  });
}

void synchronize_device(int device) {
  count(device, &Counts::synchronisations);
  for (const Point& end : locked([&](Scheduler& s) { return s.ends_on(device); })) await(end);
}

}  // namespace gradsync::sim
