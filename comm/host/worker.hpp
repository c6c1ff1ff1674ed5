#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "comm/host/engine.hpp"

namespace gradsync::detail::host {

/// The thread that runs a group's operations in order. A transport makes no progress outside its calls, so without one
/// nothing would overlap. It sleeps whenever it has nothing to do.
///
/// Two wake-ups cost more than a small operation. So a thread that waits for one which has not started runs it inline,
/// unless that could leave it stuck inside the transport or CUDA.
class Worker {
 public:
  enum class Lifetime : std::uint8_t {
    /// The thread lives as long as the worker, so `submit` never has to start one.
    permanent,
    /// `submit` starts the thread, which ends when it has been idle for a second. A job may have hundreds of groups.
    on_demand,
  };

  Worker(const Context& context, std::shared_ptr<Engine> engine, Lifetime lifetime);
  /// Waits for the submitted operations.
  ~Worker();

  Ticket submit(const Operation& operation, const Label& label, const Signature& signature);
  /// These two throw the group's error for an operation that did not succeed, once the thread has let go of its memory.
  void wait(Ticket ticket);
  bool done(Ticket ticket);
  /// Waits for all submitted operations. Returns false if the worker is stuck inside the transport or CUDA.
  bool quiesce() noexcept;

 private:
  struct Queue;

  /// Starts the thread unless it is alive. The caller holds the queue's mutex.
  void start_thread();
  static void run(Queue& queue);
  static void run_first(Queue& queue, std::unique_lock<std::mutex>& lock);
  void run_inline(std::unique_lock<std::mutex>& lock, Ticket ticket);
  bool await_end(std::unique_lock<std::mutex>& lock, Ticket ticket);

  /// Shared with the thread, which is detached if it is stuck.
  std::shared_ptr<Queue> queue_;
  std::thread thread_;
};

}  // namespace gradsync::detail::host
