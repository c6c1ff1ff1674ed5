#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/group/backend.hpp"
#include "comm/nccl/communicator.hpp"
#include "cuda_kernels/signals.hpp"

namespace gradsync::detail::nccl {

/// Knows which operations are in flight on a group's stream, and has a thread that keeps their deadline and aborts the
/// communicator when the group fails. NCCL has no timeout of its own, and a dead peer often gives no error: the kernel
/// just spins for ever.
///
/// Any CUDA call may block, as behind a full launch queue. So nothing here calls CUDA, or shares a lock with a thread
/// that does. The device reports its progress through `Signals`.
class Watchdog {
 public:
  /// `signals` is a `kernels::Signals` in pinned memory. `device_idle` may call CUDA; after an abort it is asked on a
  /// thread that can be abandoned.
  Watchdog(Context context, std::shared_ptr<Communicator> communicator, std::shared_ptr<void> signals,
           std::function<bool()> device_idle);
  ~Watchdog() { stop(); }

  /// Returns the operation that must finish before another is launched, or 0. With the launch queue full, a launch
  /// would block inside NCCL, where not every wait notices an abort.
  Ticket ticket_to_wait_for();
  /// Call this before the launch, so that the deadline covers it. The stream must write the returned ticket to
  /// `Signals::started` before the operation and to `Signals::ended` after it.
  Ticket begin_operation(const Label& label, Kind kind);
  void end_operation(std::size_t queue_entries);
  /// Replaces `begin_operation` for an operation that is captured in a CUDA graph.
  void note_captured(Kind kind);

  /// Returns whether the operation has succeeded so far, and throws the group's error if it never will.
  bool succeeded(Ticket ticket);
  [[nodiscard]] Ticket last_succeeded() const { return succeeded_; }

  /// Waits until nothing is in flight or, after a failure, until aborting has been tried.
  void quiesce() noexcept;
  /// Ends the thread, so that the communicator can be shut down.
  void stop() noexcept;

 private:
  class DeviceNotifier;

  struct InFlight {
    Label label{};
    std::size_t queue_entries = 0;
  };

  void run();
  void retire_locked();
  void check_deadline(std::unique_lock<std::mutex>& lock);
  void check_mismatch();
  bool graph_running();
  void check_graphs();
  void abort();

  Context context_;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<DeviceNotifier> alarm_;
  kernels::Signals& signals_;
  std::function<bool()> device_idle_;

  std::mutex mutex_;
  std::condition_variable changed_;
  /// The operations in flight, oldest first. Their nodes are reused through `spare_`.
  std::list<InFlight> in_flight_;
  std::list<InFlight> spare_;
  std::size_t queue_entries_ = 0;
  std::atomic<Ticket> succeeded_ = 0;
  /// The deadline counts from here: the time at which the oldest operation in flight became the oldest.
  Clock::time_point since_;
  bool stopping_ = false;
  bool aborted_ = false;

  /// Only the watchdog thread uses these: the sum of the two graph counters, and when it last changed.
  std::uint64_t graph_progress_ = 0;
  Clock::time_point graph_progress_since_;
  std::thread thread_;
};

}  // namespace gradsync::detail::nccl
