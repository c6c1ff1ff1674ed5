#pragma once

#include <nccl.h>

#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include <gradsync/nccl.hpp>

#include "comm/backend.hpp"

namespace gradsync::detail::nccl {

inline constexpr int kMostCtas = 64;

/// Throws `std::runtime_error` unless the call succeeded or is in progress.
void check(ncclResult_t status, const char* call);

ncclDataType_t nccl_type(DType dtype);

/// An NCCL communicator. Unless the settings say otherwise it is non-blocking, the only kind that can be aborted while
/// it connects.
///
/// NCCL's calls on one communicator are not thread-safe, not even the one that polls for errors, so all of them hold
/// one mutex. It is released between polls, which lets the watchdog in.
class Communicator {
 public:
  /// Collective.
  static std::shared_ptr<Communicator> join(const ncclUniqueId& id, const Context& context,
                                            const NcclOptions& settings);
  /// Wraps the caller's communicator, which is never aborted or destroyed, in order to split from it.
  static std::shared_ptr<Communicator> borrow(ncclComm_t handle, const NcclOptions& settings);
  /// Collective over an idle `parent`. Null for a negative colour. It has the parent's settings.
  static std::shared_ptr<Communicator> split(const std::shared_ptr<Communicator>& parent, int color, int key,
                                             const Context& context, Label label);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Of these, only the fields that tune NCCL count.
  [[nodiscard]] const NcclOptions& settings() const { return settings_; }

  /// Runs `calls(handle)` as one NCCL group, and returns once its kernels are on their stream. Anything put on the
  /// stream earlier than that would land ahead of them. Only one thread may launch at a time.
  template <class Calls>
  void launch(const Wait& wait, Calls calls) {
    {
      const std::lock_guard lock(mutex_);
      // Once aborted, the handle dangles; the failure is recorded before that.
      wait.failure().check();
      GroupScope group;
      calls(handle_);
      group.end();
    }
    await_ready(wait);
  }

  /// Collective. Memory that is registered with this communicator for as long as that lives, at the same offsets on all
  /// ranks. Null if the settings or NCCL's version rule that out. Not zeroed.
  std::shared_ptr<void> allocate_window(std::size_t size_bytes, const Context& context);

  /// Throws if NCCL has an asynchronous error to report. It never waits for another thread.
  void check_health();

  // Either may hang, so they belong on a thread that can be left behind.

  /// Makes running kernels exit, over whatever data they hold.
  void abort();
  /// For a healthy, idle communicator.
  void shut_down(const Wait& wait);

 private:
  /// NCCL's group depth is per thread, and a level left open would swallow the thread's later calls.
  class GroupScope {
   public:
    GroupScope();
    ~GroupScope();
    GroupScope(const GroupScope&) = delete;
    GroupScope& operator=(const GroupScope&) = delete;
    void end();

   private:
    bool open_ = true;
  };

  /// Runs `begin`, which starts to fill in the new communicator's handle, and waits until it is usable.
  static std::shared_ptr<Communicator> create(const Context& context, const NcclOptions& settings, Label label,
                                              std::function<void(Communicator&, ncclConfig_t&, const Wait&)> begin);
  bool ready_locked();
  void await_ready(const Wait& wait);
  void read_place();

  struct Window {
    std::shared_ptr<void> memory;
    /// An `ncclWindow_t`, which NCCL's own thread writes.
    void* handle = nullptr;
  };

  NcclOptions settings_;
  std::list<Window> windows_;
  std::mutex mutex_;
  ncclComm_t handle_ = nullptr;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace gradsync::detail::nccl
