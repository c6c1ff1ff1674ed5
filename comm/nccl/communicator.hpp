#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_set>

#include <gradsync/nccl.hpp>

#include "comm/health/context.hpp"
#include "comm/nccl/library.hpp"

namespace gradsync::detail::nccl {

inline constexpr int kMostCtas = 64;

/// An NCCL communicator. It is blocking, so a launch is a plain call on the caller's thread. A call that may wait for
/// another rank, such as a launch that has to connect, runs on a background thread that the caller can abandon.
///
/// One thread at a time is inside NCCL on it. Only `abort` may run concurrently with that thread, and it frees the
/// communicator only after that thread has left. A communicator can also be non-blocking, if it is borrowed or
/// NCCL_COMM_BLOCKING says so; a call then includes polling until NCCL has finished it.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  struct WindowOffset {
    /// Windows are numbered as they are opened.
    std::size_t window = 0;
    std::size_t offset = 0;
  };

  /// Collective.
  static std::shared_ptr<Communicator> join(const ncclUniqueId& id, const Context& context,
                                            const NcclOptions& settings);
  /// Wraps the caller's communicator, which is never aborted or destroyed, in order to split from it.
  static std::shared_ptr<Communicator> borrow(ncclComm_t handle, const NcclOptions& settings);
  /// Collective, and only while idle. Calls ncclCommSplit with the same settings. Returns null for a negative colour.
  std::shared_ptr<Communicator> split(int color, int key, const Context& context, Label label);

  explicit Communicator(NcclOptions settings);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Only the fields that tune NCCL are meaningful. The device, timeout and diagnostics are in the `Context`.
  [[nodiscard]] const NcclOptions& settings() const { return settings_; }

  // One thread at a time may call the next five.

  /// Issues `calls` as one NCCL group, and returns once its kernel is on the stream. It uses a background thread if
  /// NCCL may have to connect, or if `may_block` says that the launch may wait for other ranks.
  void launch(std::span<const Call> calls, cudaStream_t stream, bool may_block, const Context& context,
              const Wait& wait);
  /// Collective. Connects for the collectives among `calls` without launching them, where NCCL can do that.
  void connect(std::span<const Call> calls, cudaStream_t stream, const Context& context, const Wait& wait);

  /// Collective, and only while idle. Allocates memory, not zeroed, and registers it as a symmetric window until
  /// `close_window`. It stays unregistered if the topology has no symmetric memory.
  std::shared_ptr<void> open_window(std::size_t size_bytes, const Context& context, const Wait& wait);
  /// Call this only while the communicator is idle.
  void close_window(const void* data, const Context& context, const Wait& wait);
  [[nodiscard]] std::optional<WindowOffset> find_in_window(const void* data) const;

  /// Throws if NCCL has an asynchronous error to report. It never waits for another thread.
  void check_health();

  // These two may hang, so call them on a thread that can be abandoned.

  /// Makes running NCCL kernels exit, leaving corrupted data, and blocked calls return. It calls `kernels_may_exit` as
  /// late as possible before it waits for the kernels.
  void abort(Device device, const std::function<void()>& kernels_may_exit = {});
  /// Finalizes and destroys a communicator that is healthy and idle.
  void shut_down(const Wait& wait);

 private:
  struct Window {
    std::shared_ptr<void> memory;
    std::size_t size_bytes = 0;
    std::size_t number = 0;
    /// An `ncclWindow_t`.
    void* handle = nullptr;
  };

  [[nodiscard]] ncclConfig_t config() const;
  /// Runs `call(handle)` under `call_mutex_`. On a non-blocking communicator it then polls until NCCL has finished.
  template <class Body>
  void call_nccl(const Wait& wait, Body call);
  void await_ready(ncclComm_t handle, const Wait& wait);
  /// Runs `call` on a thread of its own, which is abandoned if the group fails or the deadline passes.
  void run_in_background(const Context& context, const Wait& wait, std::function<void(const Wait&)> call);
  /// Runs `make` in the background to create the handle of `made`, and aborts `made` unless that succeeds in time.
  void start(const std::shared_ptr<Communicator>& made, const Context& context, Label label,
             std::function<void(const Wait&)> make);
  void query_rank_and_size();

  NcclOptions settings_;
  bool blocking_ = true;
  int rank_ = 0;
  int size_ = 0;
  /// Where NCCL writes a new handle, possibly from a thread of its own.
  ncclComm_t created_ = nullptr;
  /// Null before the communicator exists, and from when it is being aborted or destroyed.
  std::atomic<ncclComm_t> handle_ = nullptr;
  std::mutex call_mutex_;
  /// Whether a non-blocking call has been given up on, and NCCL has not been aborted since.
  std::atomic<bool> job_abandoned_ = false;

  /// The `connection_key` of each launch that is known not to connect.
  std::unordered_set<std::uint64_t> connected_;
  std::list<Window> windows_;
  std::size_t windows_opened_ = 0;
};

}  // namespace gradsync::detail::nccl
