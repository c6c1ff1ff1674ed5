// Starting and ending MPI for Python. MPI_Init and MPI_Finalize wait for all ranks with no deadline, and must be called
// by the same thread. So a thread of their own calls them, and Python's thread keeps the time.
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
  struct Ending {
    /// Without MPI_Finalize, the launcher ends the other ranks and reports a failure.
    bool finalize = false;
    /// How long to wait for the other ranks before saying so.
    std::chrono::milliseconds quiet{};
    /// How long to wait for them at all, if there is a limit.
    std::optional<std::chrono::milliseconds> limit{};
  };

  /// It is never destroyed, because its thread may never end.
  static MpiLifetime& get() {
    static auto* const lifetime = new MpiLifetime;
    return *lifetime;
  }

  /// Starts MPI unless it is running. After a `TimeoutError`, another call goes on waiting for the same start.
  void start(std::chrono::milliseconds limit) {
    if (owner_ != 0 && owner_ != getpid())
      throw UsageError("this process is a forked child, and only its parent can use MPI");
    const std::lock_guard lock(mutex_);
    if (owner_ == 0) {
      int running = 0;
      MPI_Initialized(&running);
      if (running != 0) return;
      start_thread();
    }
    if (tools::wait_while_running(initialized_, limit)) return;
    throw TimeoutError("start-up timed out after " + in_seconds(limit) +
                       ": MPI_Init is still waiting for a rank; it is not known which rank is at fault");
  }

  /// Arranges the end of an MPI that `start` began. Only `on_exit` knows the status of `sys.exit`.
  void end_at_exit(const Ending& ending) {
    if (owner_ != getpid()) return;
    ending_ = ending;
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
      // MPI's own destructors would run under the thread that is still inside MPI_Init.
      (void)std::fflush(nullptr);
      std::_Exit(status);
    }
    int ended = 0;
    MPI_Finalized(&ended);
    if (status != 0 || ended != 0 || !ending_.finalize) return;

    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const std::future<void> finalized = finalize_done_.get_future();
    finalize_wanted_.set_value();
    if (ending_.limit) {
      if (tools::wait_while_running(finalized, *ending_.limit)) return;
      say("MPI_Finalize has not returned: a group has failed, and a rank is not exiting");
      std::_Exit(EXIT_FAILURE);
    }
    // Another rank may be writing a checkpoint, for however long that takes.
    auto waited = ending_.quiet;
    for (auto next = waited; !tools::wait_while_running(finalized, next); next = waited, waited *= 2) {
      say("rank " + std::to_string(rank) + " has ended, and has waited " + in_seconds(waited) +
          " in MPI_Finalize. A rank that does not say this is still working, or is stopped");
    }
  }

  static std::string in_seconds(std::chrono::milliseconds duration) {
    std::ostringstream text;
    text << std::chrono::duration<double>(duration).count() << " s";
    return text.str();
  }

  static void say(const std::string& line) { (void)std::fputs(("gradsync: " + line + "\n").c_str(), stderr); }

  std::mutex mutex_;
  /// The process that has the thread, or 0.
  std::atomic<pid_t> owner_ = 0;
  std::promise<void> initialize_done_;
  std::future<void> initialized_ = initialize_done_.get_future();
  std::promise<void> finalize_wanted_;
  std::promise<void> finalize_done_;
  Ending ending_;
};

}  // namespace gradsync::python
