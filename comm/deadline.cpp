#include "comm/deadline.hpp"

#include <algorithm>
#include <future>
#include <thread>

#include "comm/refuse.hpp"

namespace gradsync::detail {

using namespace std::chrono_literals;

Timeout checked_timeout(Timeout timeout) {
  if (timeout <= 0ms) refuse("the timeout must be positive, not {} ms", timeout.count());
  return std::min<Timeout>(timeout, std::chrono::years(10));
}

Clock::duration Backoff::sleep() const {
  const auto waited = Clock::now() - start_;
  return waited < 300us ? 0ns : std::min<Clock::duration>(waited / 16, 4ms);
}

void Backoff::pause() const {
  const Clock::duration length = sleep();
  length == 0ns ? std::this_thread::yield() : std::this_thread::sleep_for(length);
}

bool run_until(Clock::time_point deadline, std::function<void()> call) {
  std::packaged_task<void()> task(std::move(call));
  std::future<void> result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_until(deadline) != std::future_status::ready) {
    thread.detach();
    return false;
  }
  thread.join();
  result.get();
  return true;
}

}  // namespace gradsync::detail
