#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "comm/host/engine.hpp"

namespace gradsync::detail::host {

/// The thread that runs a group's operations in order. MPI makes no progress outside its calls, so without one nothing
/// would overlap. It sleeps whenever it has nothing to do.
///
/// Two wake-ups cost more than a small operation. So a thread that waits for one which has not started runs it inline,
/// unless that could leave it stuck inside MPI or CUDA.
class Worker {
 public:
  Worker(const Context& context, std::shared_ptr<Engine> engine);
  /// Waits for the submitted operations.
  ~Worker();

  Ticket submit(const Operation& operation, const Label& label, const Signature& signature);
  /// These two throw the group's error for an operation that did not succeed, once the thread has let go of its memory.
  void wait(Ticket ticket);
  bool done(Ticket ticket);
  /// Waits for all submitted operations. Returns false if the worker is stuck inside MPI or CUDA.
  bool quiesce() noexcept;

 private:
  struct Queue;

  static void run(Queue& queue);
  static void run_first(Queue& queue, std::unique_lock<std::mutex>& lock);
  void run_inline(std::unique_lock<std::mutex>& lock, Ticket ticket);
  bool await_end(std::unique_lock<std::mutex>& lock, Ticket ticket);

  /// Shared with the thread, which is detached if it is stuck.
  std::shared_ptr<Queue> queue_;
  std::thread thread_;
};

}  // namespace gradsync::detail::host
