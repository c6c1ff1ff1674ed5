// A library cannot be notified that its process was suspended: it may not take over SIGCONT, and a frozen cgroup gets
// no signal. So a thread ticks every 100 ms, and the clock may run only up to a ceiling 300 ms past the last tick.
// After a suspension every thread reads that ceiling, and the next tick adds the rest of the gap to `stopped_for`,
// which all later readings subtract. A process that is starved of CPU time looks the same, so its deadlines move too.
#include "comm/base/clock.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "comm/base/per_process.hpp"

namespace gradsync::detail {
namespace {

constexpr std::chrono::milliseconds kTickPeriod{100};
constexpr std::chrono::milliseconds kLongestGap{300};

struct alignas(64) ClockState {
  std::atomic<Clock::duration> stopped_for{};
  std::atomic<Clock::time_point> ceiling = Clock::time_point::max();
};
constinit ClockState clock_state;

Clock::duration steady_time() { return std::chrono::steady_clock::now().time_since_epoch(); }

void remove_ceiling() { clock_state.ceiling = Clock::time_point::max(); }

void tick() {
  const Clock::duration steady = steady_time();
  const auto now = std::min(Clock::time_point(steady - clock_state.stopped_for.load()), clock_state.ceiling.load());
  clock_state.stopped_for = steady - now.time_since_epoch();
  clock_state.ceiling = now + kLongestGap;
}

class Ticker {
 public:
  Ticker() {
    // A forked child has no ticker thread to raise the ceiling, so its clock must not have one.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, remove_ceiling);
    const std::lock_guard lock(mutex_);
    thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
    // Tick once now, because the process may be suspended before the thread first runs.
    tick();
  }

 private:
  void run(const std::stop_token& stop) {
    pthread_setname_np(pthread_self(), "gradsync-clock");
    std::unique_lock lock(mutex_);
    while (!stopped_.wait_for(lock, stop, kTickPeriod, [&] { return stop.stop_requested(); })) tick();
    remove_ceiling();
  }

  std::mutex mutex_;
  std::condition_variable_any stopped_;
  std::jthread thread_;
};

}  // namespace

// The order of the three reads keeps the result right if the process is stopped between any two of them.
Clock::time_point Clock::now() noexcept {
  const time_point ceiling = clock_state.ceiling;
  const duration stopped_for = clock_state.stopped_for;
  return std::min(time_point(steady_time() - stopped_for), ceiling);
}

std::shared_ptr<const void> watch_for_stops() { return PerProcess<Ticker>::get_or_make(); }

}  // namespace gradsync::detail
