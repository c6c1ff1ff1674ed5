#pragma once

#include <memory>
#include <thread>

#include "comm/base/clock.hpp"

namespace gradsync::detail {

/// The thread that polls the monitors of a group and of all groups split from it. Groups that were started separately
/// have a thread each, because a call to one group's store may block.
class MonitorThread {
 public:
  class Task {
   public:
    virtual ~Task() = default;
    /// Returns how soon it wants to be polled again, or zero if it has ended. `overslept` is how late this call is.
    virtual Clock::duration poll(Clock::duration overslept) = 0;
  };

  MonitorThread();
  /// Detaches the thread if a task has not ended, since it is then stuck.
  ~MonitorThread();
  MonitorThread(const MonitorThread&) = delete;
  MonitorThread& operator=(const MonitorThread&) = delete;

  /// Starts the thread with the first task. Throws `std::system_error` if it cannot.
  void add(std::shared_ptr<Task> task);
  /// Polls all tasks as soon as possible.
  void wake();
  void note_stuck();
  /// Whether the calling thread is a monitor thread.
  static bool is_current();

 private:
  struct State;

  static void run(State& state);

  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace gradsync::detail
