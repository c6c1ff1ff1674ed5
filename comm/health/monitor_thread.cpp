#include "comm/health/monitor_thread.hpp"

#include <pthread.h>

#include <condition_variable>
#include <list>
#include <mutex>

namespace gradsync::detail {
namespace {

thread_local bool on_monitor_thread = false;

}  // namespace

struct MonitorThread::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::list<std::shared_ptr<Task>> added;
  bool woken = false;
  bool stopping = false;
  bool stuck = false;
};

MonitorThread::MonitorThread() : state_(std::make_shared<State>()) {}

MonitorThread::~MonitorThread() {
  std::unique_lock lock(state_->mutex);
  state_->stopping = true;
  const bool stuck = state_->stuck;
  lock.unlock();
  state_->changed.notify_one();
  if (thread_.joinable()) stuck ? thread_.detach() : thread_.join();
}

void MonitorThread::add(std::shared_ptr<Task> task) {
  const std::lock_guard lock(state_->mutex);
  if (!thread_.joinable()) thread_ = std::thread([state = state_] { run(*state); });
  state_->added.push_back(std::move(task));
  state_->changed.notify_one();
}

void MonitorThread::wake() {
  const std::lock_guard lock(state_->mutex);
  state_->woken = true;
  state_->changed.notify_one();
}

void MonitorThread::note_stuck() {
  const std::lock_guard lock(state_->mutex);
  state_->stuck = true;
}

bool MonitorThread::is_current() { return on_monitor_thread; }

void MonitorThread::run(State& state) {
  pthread_setname_np(pthread_self(), "gradsync-side");
  on_monitor_thread = true;
  std::list<std::shared_ptr<Task>> tasks;
  for (auto wake_at = Clock::now();;) {
    {
      std::unique_lock lock(state.mutex);
      state.changed.wait_until(
          lock, wake_at, [&] { return state.woken || state.stopping || (tasks.empty() && !state.added.empty()); });
      if (state.stopping) return;
      state.woken = false;
      tasks.splice(tasks.end(), state.added);
    }
    const Clock::duration overslept = Clock::now() - wake_at;
    Clock::duration pause = std::chrono::hours(1);
    tasks.remove_if([&](const std::shared_ptr<Task>& task) {
      const Clock::duration wanted = task->poll(overslept);
      if (wanted > Clock::duration::zero()) pause = std::min(pause, wanted);
      return wanted == Clock::duration::zero();
    });
    // Hundreds of groups are polled less often, so that they take about as much of a core as a hundred do.
    const Clock::duration for_all = std::ssize(tasks) * std::chrono::microseconds(200);
    wake_at = Clock::now() + std::max(pause, std::min<Clock::duration>(for_all, std::chrono::milliseconds(250)));
  }
}

}  // namespace gradsync::detail
