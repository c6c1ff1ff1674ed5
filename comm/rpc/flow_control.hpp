// Flow control for a caller's requests. The requests to one callee at one nesting depth share a *window* of a fixed
// number of bytes. A request of any size is admitted while its window is not full; otherwise its thread waits its turn.
// It counts until the callee answers it, even after a timeout, since the callee still holds the request.
//
// This cannot deadlock. A handler's calls use the next depth's window, so a full window waits only for deeper ones.
// Replies, notices and internal calls have no window. A handler may also wait for a later call at its own depth, so the
// callee reports long-running handlers, whose requests then stop counting. Its thread limit bounds their number.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::remote {

/// A request counts as at least this many bytes, which covers its bookkeeping on the caller and the callee.
inline constexpr std::size_t kMinRequestBytes = 4096;

/// Thread-safe.
class FlowControl {
 public:
  explicit FlowControl(std::size_t window_bytes) : window_bytes_(window_bytes) {}

  /// Waits until the request's window has room. Returns false at the deadline, or after `close(callee)`.
  bool acquire(std::uint64_t call, int callee, int depth, std::size_t size_bytes, Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    Window& window = windows_[{callee, depth}];
    const auto has_room = [&] { return window.used_bytes < window_bytes_; };
    bool in_time = true;
    if (!window.waiters.empty() || !has_room()) {
      const auto own = window.waiters.emplace(window.waiters.end());
      in_time = own->wait_until(
          lock, deadline, [&] { return closed_.contains(callee) || (own == window.waiters.begin() && has_room()); });
      window.waiters.erase(own);
    }
    const bool acquired = in_time && !closed_.contains(callee);
    if (acquired) {
      const Entry entry{&window, std::max(size_bytes, kMinRequestBytes)};
      entries_.emplace(call, entry);
      window.used_bytes += entry.size_bytes;
    }
    wake_first(window);
    return acquired;
  }

  /// Stops counting the call's request, if it is still counted.
  void release(std::uint64_t call) {
    const std::lock_guard lock(mutex_);
    const auto entry = entries_.extract(call);
    if (entry.empty()) return;
    entry.mapped().window->used_bytes -= entry.mapped().size_bytes;
    wake_first(*entry.mapped().window);
  }

  void close(int callee) {
    const std::lock_guard lock(mutex_);
    closed_.insert(callee);
    for (auto next = windows_.lower_bound({callee, 0}); next != windows_.end() && next->first.first == callee; ++next) {
      for (std::condition_variable& waiter : next->second.waiters) waiter.notify_one();
    }
  }

 private:
  struct Window {
    std::size_t used_bytes = 0;
    /// The threads that wait, oldest first.
    std::list<std::condition_variable> waiters;
  };

  struct Entry {
    Window* window;
    std::size_t size_bytes;
  };

  void wake_first(Window& window) const {
    if (!window.waiters.empty() && window.used_bytes < window_bytes_) window.waiters.front().notify_one();
  }

  const std::size_t window_bytes_;
  std::mutex mutex_;
  /// The windows, keyed by callee and nesting depth.
  std::map<std::pair<int, int>, Window> windows_;
  std::map<std::uint64_t, Entry> entries_;
  std::set<int> closed_;
};

}  // namespace gradsync::detail::remote
