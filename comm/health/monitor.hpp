#pragma once

#include <memory>

#include "comm/health/context.hpp"
#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

class MonitorThread;

/// Runs a group's `SideProtocol` on a `MonitorThread`, so that the rank answers and reports failures even while its
/// other threads are blocked. Those threads reach it through the group's `Failure`.
class Monitor {
 public:
  /// `channel` may be null. Stall warnings and flight records then still work, but other ranks cannot be asked. A
  /// group from a split shares the thread of its `parent`.
  Monitor(const Context& context, std::unique_ptr<SideChannel> channel, const Monitor* parent = nullptr);
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  [[nodiscard]] bool has_channel() const;
  /// Calls `SideChannel::split`, or returns null if there is no channel.
  [[nodiscard]] std::unique_ptr<SideChannel> split_channel(int color, int rank, int size, const Wait& wait) const;

 private:
  class Task;

  std::shared_ptr<MonitorThread> thread_;
  /// The thread shares the task, because it is detached if it is stuck in a call to the user's store.
  std::shared_ptr<Task> task_;
};

}  // namespace gradsync::detail
