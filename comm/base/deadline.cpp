#include "comm/base/deadline.hpp"

#include <sys/prctl.h>

#include <algorithm>
#include <thread>

#include "comm/base/background_call.hpp"
#include "comm/base/reject.hpp"

namespace gradsync::detail {

using namespace std::chrono_literals;

Timeout checked_timeout(Timeout timeout) {
  if (timeout <= 0ms) reject("the timeout must be positive, not {} ms", timeout.count());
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

LowLatencyBackoff::~LowLatencyBackoff() {
  if (slack_ns_ > 0) prctl(PR_SET_TIMERSLACK, slack_ns_);
}

void LowLatencyBackoff::pause() {
  const auto waited = Clock::now() - start_;
  if (waited < 300us) return std::this_thread::yield();
  if (slack_ns_ < 0) {
    // By default Linux lets each sleep run 50 us over.
    slack_ns_ = prctl(PR_GET_TIMERSLACK);
    prctl(PR_SET_TIMERSLACK, 1);
  }
  // A wait of many seconds is a stall, in which microseconds no longer matter.
  std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 200'000, 15us, 4ms));
}

bool run_until(Clock::time_point deadline, std::function<void()> call) {
  BackgroundCall running(std::move(call));
  if (!running.ends_by(deadline)) return false;
  running.join();
  return true;
}

}  // namespace gradsync::detail
