#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include "comm/cuda/runtime.hpp"
#include "comm/nccl/communicator.hpp"

namespace gradsync::detail::nccl {

/// Knows which operations are in flight on a group's stream, and has a thread that aborts the communicator when the
/// group fails. NCCL has no timeout of its own, and a dead peer often gives no error: the kernel just spins for ever.
class Watchdog {
 public:
  Watchdog(Context context, std::shared_ptr<Communicator> communicator, Stream stream);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  /// What is put on the stream between these two calls is one operation.
  void begin_operation();
  Ticket end_operation(const Label& label, const std::shared_ptr<Timing>& timing);

  /// Also keeps the deadline for operations in graphs, by their `Graphs::pulse`.
  void watch(std::shared_ptr<void> pulse);

  // These throw the group's error unless the operation is known to have succeeded.
  void hold_back(Stream stream, Ticket ticket);
  bool done(Ticket ticket);
  void synchronize(Ticket ticket);

  /// Waits until nothing is in flight or, after a failure, until aborting has been tried.
  void quiesce() noexcept;
  /// Ends the thread, so that the communicator can be shut down.
  void stop() noexcept;

 private:
  struct Flight {
    /// Tells a rank whose device is late from one that is waiting for it.
    cuda::Event start{};
    cuda::Event end{};
    Label label{};
    /// Host functions on the stream write to it.
    std::shared_ptr<Timing> timing{};
  };

  void run();
  void retire_locked();
  void check_deadline(std::unique_lock<std::mutex>& lock);
  /// Whether an operation in a graph is running.
  bool feel_pulse_locked();
  void check_graphs();
  void abort();

  Context context_;
  std::shared_ptr<Communicator> communicator_;
  Stream stream_;

  std::mutex mutex_;
  std::condition_variable changed_;
  /// Oldest first. Nodes are reused, and with them their events.
  std::list<Flight> flights_;
  std::list<Flight> spare_;
  Ticket succeeded_ = 0;
  /// When the oldest flight became the oldest.
  Clock::time_point since_;
  std::shared_ptr<void> pulse_;
  /// Its last value, and since when it has had that.
  std::uint64_t beats_ = 0;
  Clock::time_point beats_since_;
  bool stopping_ = false;
  bool aborted_ = false;
  std::thread thread_;
};

}  // namespace gradsync::detail::nccl
