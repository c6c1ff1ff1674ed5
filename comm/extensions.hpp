#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <set>

#include "comm/clock.hpp"

namespace gradsync::detail {

/// What postpones the deadlines of a group and of the groups split from it: this rank's `TimeoutExtension`s, and the
/// leases that other ranks send during theirs. Thread-safe.
class Extensions {
 public:
  /// No wait times out before this.
  [[nodiscard]] Clock::time_point not_before() const { return not_before_; }
  /// The latest limit of this rank's open extensions.
  [[nodiscard]] std::optional<Clock::time_point> own_limit() const {
    const std::lock_guard lock(mutex_);
    return open_.empty() ? std::nullopt : std::optional(*open_.rbegin());
  }

  void open(Clock::time_point limit) {
    const std::lock_guard lock(mutex_);
    open_.insert(limit);
    update();
  }
  /// Waits that are under way get up to `timeout` more.
  void close(Clock::time_point limit, Clock::duration timeout) {
    grant(std::min(limit, Clock::now() + timeout));
    const std::lock_guard lock(mutex_);
    open_.erase(open_.find(limit));
    update();
  }
  void grant(Clock::time_point until) {
    const std::lock_guard lock(mutex_);
    granted_ = std::max(granted_, until);
    update();
  }

 private:
  void update() { not_before_ = open_.empty() ? granted_ : std::max(granted_, *open_.rbegin()); }

  mutable std::mutex mutex_;
  std::multiset<Clock::time_point> open_;
  Clock::time_point granted_;
  std::atomic<Clock::time_point> not_before_;
};

}  // namespace gradsync::detail
