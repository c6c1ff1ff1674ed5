#include "comm/rpc/flow_control.hpp"

#include <algorithm>

namespace gradsync::detail::remote {

bool FlowControl::enter(std::uint64_t call, int callee, int depth, std::size_t size_bytes, Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  Window& window = windows_[{callee, depth}];
  const auto has_room = [&] { return window.used_bytes < window_bytes_; };
  bool in_time = true;
  if (!window.line.empty() || !has_room()) {
    const auto own = window.line.emplace(window.line.end());
    in_time = own->wait_until(lock, deadline,
                              [&] { return closed_.contains(callee) || (own == window.line.begin() && has_room()); });
    window.line.erase(own);
  }
  const bool enters = in_time && !closed_.contains(callee);
  if (enters) {
    const Entry entry{&window, std::max(size_bytes, kLeastRequestBytes)};
    entries_.emplace(call, entry);
    window.used_bytes += entry.size_bytes;
  }
  wake_first(window);
  return enters;
}

void FlowControl::leave(std::uint64_t call) {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.extract(call);
  if (entry.empty()) return;
  entry.mapped().window->used_bytes -= entry.mapped().size_bytes;
  wake_first(*entry.mapped().window);
}

void FlowControl::close(int callee) {
  const std::lock_guard lock(mutex_);
  closed_.insert(callee);
  for (auto next = windows_.lower_bound({callee, 0}); next != windows_.end() && next->first.first == callee; ++next) {
    for (std::condition_variable& waiter : next->second.line) waiter.notify_one();
  }
}

void FlowControl::wake_first(Window& window) const {
  if (!window.line.empty() && window.used_bytes < window_bytes_) window.line.front().notify_one();
}

}  // namespace gradsync::detail::remote
