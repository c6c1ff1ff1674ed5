#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>

namespace gradsync::tools {

/// Whether `future` became ready within `limit`. It adds up short waits instead of reading the clock, so time that the
/// process spends stopped (SIGSTOP) does not count.
inline bool wait_while_running(const std::future<void>& future, std::chrono::milliseconds limit) {
  constexpr std::chrono::milliseconds kSlice{250};
  for (auto left = limit; left.count() > 0; left -= kSlice) {
    if (future.wait_for(std::min(left, kSlice)) == std::future_status::ready) return true;
  }
  return false;
}

/// A watchdog for MPI and NCCL calls that have no timeout of their own. If `note_progress` is not called for `limit`,
/// it prints `message` and ends the process. The launcher then ends the other ranks.
class Watch {
 public:
  Watch(std::chrono::milliseconds limit, const std::string& message)
      : limit_(limit),
        line_("gradsync: " + message + "\n"),
        thread_(std::async(std::launch::async, [this, ended = done_.get_future()] { watch(ended); })) {}
  ~Watch() { done_.set_value(); }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  void note_progress() { progressed_.store(true, std::memory_order_relaxed); }

 private:
  void watch(const std::future<void>& ended) {
    while (!wait_while_running(ended, limit_)) {
      if (progressed_.exchange(false)) continue;
      (void)std::fputs(line_.c_str(), stderr);
      std::_Exit(EXIT_FAILURE);
    }
  }

  std::chrono::milliseconds limit_;
  std::string line_;
  std::atomic<bool> progressed_ = false;
  std::promise<void> done_;
  std::future<void> thread_;
};

}  // namespace gradsync::tools
