#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

/// Tracks how far the deadlines of a group, and of the groups split from it, are postponed. This rank's own
/// `TimeoutExtension`s call `open` and `close`, and a lease from another rank's extension calls `grant`. Thread-safe.
class Extensions {
 public:
  /// Returns the time before which no wait may time out.
  [[nodiscard]] Clock::time_point not_before() const { return not_before_; }
  /// Like `not_before`, but counts only this rank's own extensions.
  [[nodiscard]] Clock::time_point own_end() const { return own_end_; }

  void open(Clock::time_point limit) {
    const std::lock_guard lock(mutex_);
    open_.insert(limit);
    update();
  }
  /// Ends the extension opened with `limit`. Waits in progress get `timeout` more, but not beyond `limit`.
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
