#pragma once

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>

#include "tools/cli/status.hpp"

namespace gradsync::cli {

/// Ends the process if it makes no progress, for calls of MPI and NCCL that cannot time out by themselves. The
/// launcher then ends the other ranks. It gives gradsync's own deadlines, which can name a culprit, the first word.
class Watch {
 public:
  Watch(const char* what, std::chrono::milliseconds timeout)
      : what_(what),
        limit_(timeout + std::chrono::seconds(5)),
        thread_(std::async(std::launch::async, [this, ended = done_.get_future()] { watch(ended); })) {}
  ~Watch() { done_.set_value(); }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  void note_progress() { progressed_.store(true, std::memory_order_relaxed); }

 private:
  void watch(const std::future<void>& ended) {
    while (ended.wait_for(limit_) != std::future_status::ready) {
      if (progressed_.exchange(false)) continue;
      complain(fmt::format("{} has not returned in {:g} s: a rank is stopped or missing", what_,
                           std::chrono::duration<double>(limit_).count()));
      std::_Exit(kFailed);
    }
  }

  const char* what_;
  std::chrono::milliseconds limit_;
  std::atomic<bool> progressed_ = false;
  std::promise<void> done_;
  std::future<void> thread_;
};

}  // namespace gradsync::cli
