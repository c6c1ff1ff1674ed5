// MPI_Init and MPI_Finalize wait for all ranks with no timeout, and must be called by the same thread. So a dedicated
// thread calls both, and the caller waits for it with a timeout.
#include "comm/bootstrap/mpi/lifetime.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/health/failure.hpp"

namespace gradsync::detail::mpi {
namespace {

using namespace std::chrono_literals;

/// Starting or ending a process can take seconds, as Python's does.
constexpr Timeout kShortestLifetimeWait = 10s;

class Lifetime {
 public:
  /// The instance is never destroyed, because its thread may never end.
  static Lifetime& get() {
    static auto* const lifetime = new Lifetime;
    return *lifetime;
  }

  void start(Timeout timeout) {
    if (owner_ != 0 && owner_ != getpid()) reject("this process is a forked child, and only its parent can use MPI");
    const std::lock_guard lock(mutex_);
    longest_timeout_ = std::max(longest_timeout_.load(), timeout);
    if (running_) return;
    int initialized = 0;
    if (owner_ == 0) MPI_Initialized(&initialized);
    if (initialized != 0) return;
    const Timeout limit = std::max(timeout, kShortestLifetimeWait);
    try {
      if (owner_ == 0) start_thread();
      running_ = ends_within(initialized_, limit);
    } catch (const std::system_error& error) {
      throw GroupError(fmt::format("start-up failed: this process cannot start a thread: {}", error.what()));
    }
    // Exit handlers run in reverse order, so this one runs before any that MPI_Init has registered so far. Unlike
    // `atexit`, `on_exit` is told the status.
    on_exit([](int status, void*) { get().end(status); }, nullptr);
    if (running_) return;
    throw TimeoutError(fmt::format("start-up timed out after {:g} s: MPI_Init is still waiting for a rank{}",
                                   seconds(limit), kCulpritUnknown));
  }

 private:
  Lifetime() = default;

  bool ends_within(const std::future<void>& call, Timeout limit) {
    if (!clock_thread_) clock_thread_ = watch_for_stops();
    return call.wait_until(Clock::now() + limit) == std::future_status::ready;
  }

  void start_thread() {
    std::thread([this] {
      pthread_setname_np(pthread_self(), "gradsync-mpi");
      int provided = 0;
      MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
      initialize_done_.set_value();
      finalize_wanted_.get_future().wait();
      MPI_Finalize();
      finalize_done_.set_value();
    }).detach();
    owner_ = getpid();
  }

  void end(int status) {
    if (owner_ != getpid()) return;
    if (initialized_.wait_for(0s) != std::future_status::ready) {
      // A normal exit would run MPI's destructors while the dedicated thread is still inside MPI_Init.
      exit_now(status);
    }
    if (status == 0 && is_running()) finalize();
  }

  void finalize() {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const std::future<void> finalized = finalize_done_.get_future();
    (void)std::fflush(nullptr);
    finalize_wanted_.set_value();
    if (ranks_may_be_lost()) {
      if (ends_within(finalized, std::max(longest_timeout_.load(), kShortestLifetimeWait))) return;
      warn("MPI_Finalize has not returned: a group has failed, and a rank is not exiting");
      exit_now(EXIT_FAILURE);
    }
    // Another rank may be writing a checkpoint, for however long that takes.
    Timeout waited = std::clamp<Timeout>(longest_timeout_.load() / 3, 1s, 30s);
    for (Timeout next = waited; !ends_within(finalized, next); next = waited, waited *= 2) {
      warn(
          fmt::format("rank {} has ended, and has waited {:g} s in MPI_Finalize. A rank that does not say this is "
                      "still working, or is stopped",
                      rank, seconds(waited)));
    }
  }

  [[noreturn]] static void exit_now(int status) {
    (void)std::fflush(nullptr);
    std::_Exit(status);
  }

  static void warn(const std::string& line) { (void)std::fputs(("gradsync: " + line + "\n").c_str(), stderr); }

  std::mutex mutex_;
  /// The process that started the dedicated thread, or 0 if none has.
  std::atomic<pid_t> owner_ = 0;
  std::atomic<Timeout> longest_timeout_{};
  bool running_ = false;
  std::shared_ptr<const void> clock_thread_;
  std::promise<void> initialize_done_;
  std::future<void> initialized_ = initialize_done_.get_future();
  std::promise<void> finalize_wanted_;
  std::promise<void> finalize_done_;
};

}  // namespace

void start(std::chrono::milliseconds timeout) { Lifetime::get().start(checked_timeout(timeout)); }

}  // namespace gradsync::detail::mpi
