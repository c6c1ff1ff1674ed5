// Initialises and finalises MPI for Python. MPI_Init and MPI_Finalize wait for all ranks with no timeout, and must be
// called by the same thread. So a dedicated thread calls both, and Python's thread waits for it with a timeout.
#pragma once

#include <mpi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <thread>

#include <gradsync/error.hpp>

#include "tools/watch.hpp"

namespace gradsync::python {

class MpiLifetime {
 public:
  struct ExitOptions {
    /// Without MPI_Finalize, the launcher ends the other ranks and reports a failure.
    bool finalize = false;
    /// How long to wait in MPI_Finalize before printing a warning.
    std::chrono::milliseconds warn_after{};
    /// How long to wait in MPI_Finalize before exiting with a failure. By default there is no limit.
    std::optional<std::chrono::milliseconds> limit{};
  };

  /// The instance is never destroyed, because its thread may never end.
  static MpiLifetime& get() {
    static auto* const lifetime = new MpiLifetime;
    return *lifetime;
  }

  /// Initialises MPI unless that has been done. After a `TimeoutError`, another call waits for the same MPI_Init.
  void start(std::chrono::milliseconds limit) {
    if (owner_ != 0 && owner_ != getpid())
      throw UsageError("this process is a forked child, and only its parent can use MPI");
    const std::lock_guard lock(mutex_);
    if (owner_ == 0) {
      int initialized = 0;
      MPI_Initialized(&initialized);
      if (initialized != 0) return;
      start_thread();
    }
    if (tools::wait_while_running(initialized_, limit)) return;
    throw TimeoutError("start-up timed out after " + in_seconds(limit) +
                       ": MPI_Init is still waiting for a rank; it is not known which rank is at fault");
  }

  /// Finalises MPI at exit if `start` initialised it. Unlike `atexit`, `on_exit` is told the status of `sys.exit`.
  void finalize_at_exit(const ExitOptions& options) {
    if (owner_ != getpid()) return;
    exit_options_ = options;
    on_exit([](int status, void*) { get().end(status); }, nullptr);
  }

 private:
  MpiLifetime() = default;

  void start_thread() {
    try {
      std::thread([this] {
        pthread_setname_np(pthread_self(), "gradsync-mpi");
        int provided = 0;
        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
        initialize_done_.set_value();
        finalize_wanted_.get_future().wait();
        MPI_Finalize();
        finalize_done_.set_value();
      }).detach();
    } catch (const std::system_error& error) {
      throw Error(std::string("cannot start a thread for MPI: ") + error.what());
    }
    owner_ = getpid();
  }

  void end(int status) {
    if (owner_ != getpid()) return;
    if (initialized_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      // A normal exit would run MPI's destructors while the dedicated thread is still inside MPI_Init.
      (void)std::fflush(nullptr);
      std::_Exit(status);
    }
    int ended = 0;
    MPI_Finalized(&ended);
    if (status != 0 || ended != 0 || !exit_options_.finalize) return;

    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const std::future<void> finalized = finalize_done_.get_future();
    finalize_wanted_.set_value();
    if (exit_options_.limit) {
      if (tools::wait_while_running(finalized, *exit_options_.limit)) return;
      warn("MPI_Finalize has not returned: a group has failed, and a rank is not exiting");
      std::_Exit(EXIT_FAILURE);
    }
    // Another rank may be writing a checkpoint, for however long that takes.
    auto waited = exit_options_.warn_after;
    for (auto next = waited; !tools::wait_while_running(finalized, next); next = waited, waited *= 2) {
      warn("rank " + std::to_string(rank) + " has ended, and has waited " + in_seconds(waited) +
           " in MPI_Finalize. A rank that does not say this is still working, or is stopped");
    }
  }

  static std::string in_seconds(std::chrono::milliseconds duration) {
    std::ostringstream text;
    text << std::chrono::duration<double>(duration).count() << " s";
    return text.str();
  }

  static void warn(const std::string& line) { (void)std::fputs(("gradsync: " + line + "\n").c_str(), stderr); }

  std::mutex mutex_;
  /// The process that started the dedicated thread, or 0 if none has.
  std::atomic<pid_t> owner_ = 0;
  std::promise<void> initialize_done_;
  std::future<void> initialized_ = initialize_done_.get_future();
  std::promise<void> finalize_wanted_;
  std::promise<void> finalize_done_;
  ExitOptions exit_options_;
};

}  // namespace gradsync::python
