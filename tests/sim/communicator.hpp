// Models an NCCL communicator: blocking and non-blocking calls, sticky errors, injected faults, aborts, and the order
// of its kernels. It leaves connecting and allocating to a `HostSide`, and moving data to an `Exchange`. NCCL's
// background threads are not modelled, so a non-blocking call makes progress only when it is polled.
#pragma once

#include <nccl.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tests/sim/fabric.hpp"
#include "tests/sim/host_side.hpp"
#include "tests/sim/scheduler.hpp"
#include "tests/sim/state.hpp"

/// Each call goes to the host side first, and leaves a *job* to run once the host side has finished, such as enqueueing
/// the kernel. In non-blocking mode the job runs only inside `poll`, so anything that the caller enqueues on the stream
/// without polling first runs ahead of NCCL's kernel.
struct ncclComm {  // NOLINT(readability-identifier-naming)
 public:
  /// A guard that every call holds. NCCL's calls on one communicator are not thread-safe, so overlapping calls end the
  /// process.
  class Call {
   public:
    explicit Call(ncclComm* communicator, const char* misuse = "two threads are inside NCCL on one communicator");
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

   private:
    ncclComm* communicator_;
  };

  using Operations = std::vector<gradsync::sim::Operation>;

  ncclComm(std::unique_ptr<gradsync::sim::HostSide> host_side, std::uint64_t id, int rank, int size, int device,
           bool blocking);
  ~ncclComm();
  ncclComm(const ncclComm&) = delete;
  ncclComm& operator=(const ncclComm&) = delete;

  [[nodiscard]] int rank() const { return link_->fabric.rank(); }
  [[nodiscard]] int size() const { return link_->fabric.size(); }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool blocking() const { return blocking_; }

  /// Advances the current job. Returns the sticky error if there is one, or ncclInProgress while the job is unfinished.
  ncclResult_t poll();
  /// Returns ncclSuccess if a new call may be made. A call while a job is unfinished becomes the sticky error.
  ncclResult_t admit();

  // `begin_init` never blocks, and `finish_init` may.
  void begin_init(const ncclUniqueId& id, ncclConfig_t* config);
  ncclResult_t finish_init();
  ncclResult_t launch(Operations operations, cudaStream_t stream);
  /// Implements ncclGroupSimulateEnd, which makes the connections that a launch would need but launches nothing.
  ncclResult_t simulate(const Operations& operations, cudaStream_t stream, ncclSimInfo_t* info);
  ncclResult_t register_window(void* data, std::size_t size_bytes, ncclWindow_t* window, int flags);
  ncclResult_t deregister_window(ncclWindow_t window);
  ncclResult_t split(int color, int key, ncclConfig_t* config, ncclComm** child);

  /// Makes kernels and blocked calls stop waiting. It is the only call that may overlap another one.
  void set_abort_flag();

  // These three wait for the communicator's kernels. They cannot finish while a CUDA graph contains one of those
  // kernels.
  ncclResult_t finalize();
  ncclResult_t destroy();
  void finish_abort();

 private:
  /// The state that kernels use. It is shared with them, because they may outlive the communicator.
  struct Link {
    gradsync::sim::Fabric fabric;
    std::atomic<bool> aborted = false;
  };

  struct Window {
    ncclWindow_t handle;
    std::span<const std::byte> memory;
    gradsync::sim::Point last_kernel{};
  };

  /// Unless `fault` is injected, makes `call` to the host side, and then polls `job` until it returns true.
  template <class HostCall>
  ncclResult_t start(gradsync::sim::Fault fault, HostCall call, std::function<bool()> job);
  void advance();
  void enqueue_kernel(Operations operations, cudaStream_t stream, bool hangs);
  void await_kernels();

  [[nodiscard]] bool in_graph() const { return graph_token_.use_count() > 1; }

  std::unique_ptr<gradsync::sim::HostSide> host_side_;
  std::shared_ptr<Link> link_;
  std::shared_ptr<void> graph_token_ = std::make_shared<int>();
  int device_;
  bool blocking_;
  gradsync::sim::Fault init_fault_ = gradsync::sim::Fault::none;
  std::atomic<bool> in_call_ = false;
  ncclResult_t error_ = ncclSuccess;
  /// An asynchronous error. The next poll reports it, after the launch that caused it has returned success.
  ncclResult_t next_error_ = ncclSuccess;
  std::function<bool()> job_;
  std::uint64_t idle_polls_ = 0;
  /// The operations of the launch that is in progress.
  Operations operations_;
  gradsync::sim::Point last_kernel_;
  std::vector<Window> windows_;
  std::uint64_t splits_ = 0;
  /// The new communicator of a split that is in progress.
  std::unique_ptr<ncclComm> child_;
};
