#pragma once

#include <memory>

#include "comm/health/context.hpp"
#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

/// A thread that attends to a group's side channel, whatever the rank's other threads are stuck in. It connects
/// those threads to the `SideProtocol`, which decides what to send.
class Monitor {
 public:
  /// Without a channel there are still warnings and flight records, but no names.
  Monitor(const Context& context, std::unique_ptr<SideChannel> channel);
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  [[nodiscard]] bool has_channel() const;
  /// See `SideChannel::split`. Null too if there is no channel.
  [[nodiscard]] std::unique_ptr<SideChannel> split_channel(int color, int rank, int size, const Wait& wait) const;

 private:
  class Thread;

  /// Shared with the thread, which is left behind if it is stuck in the caller's store.
  std::shared_ptr<Thread> thread_;
};

}  // namespace gradsync::detail
