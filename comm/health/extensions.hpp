#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

/// What postpones the deadlines of a group and of the groups split from it: this rank's `TimeoutExtension`s, and the
/// leases that other ranks send during theirs. Thread-safe.
class Extensions {
 public:
  /// No wait times out before this.
  [[nodiscard]] Clock::time_point not_before() const { return not_before_; }
  /// Until when this rank's own extensions postpone the deadlines.
  [[nodiscard]] Clock::time_point own_end() const { return own_end_; }

  void open(Clock::time_point limit) {
    const std::lock_guard lock(mutex_);
    open_.insert(limit);
    update();
  }
  /// Waits that are under way get up to `timeout` more.
  void close(Clock::time_point limit, Clock::duration timeout) {
    const std::lock_guard lock(mutex_);
    closed_end_ = std::max(closed_end_, std::min(limit, Clock::now() + timeout));
    open_.erase(open_.find(limit));
    update();
  }
  void grant(Clock::time_point until) {
    const std::lock_guard lock(mutex_);
    granted_ = std::max(granted_, until);
    update();
  }

 private:
  void update() {
    own_end_ = open_.empty() ? closed_end_ : std::max(closed_end_, *open_.rbegin());
    not_before_ = std::max(granted_, own_end_.load());
  }

  std::mutex mutex_;
  std::multiset<Clock::time_point> open_;
  Clock::time_point closed_end_;
  Clock::time_point granted_;
  std::atomic<Clock::time_point> own_end_;
  std::atomic<Clock::time_point> not_before_;
};

}  // namespace gradsync::detail
