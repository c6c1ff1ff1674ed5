#pragma once

#include <nccl.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "tests/sim/exchange.hpp"
#include "tests/sim/scheduler.hpp"
#include "tests/sim/state.hpp"

/// A simulated NCCL communicator. In non-blocking mode a call only starts a *job*, which gets on when it is polled and
/// at no other time. So whatever is put on a stream without polling first lands ahead of NCCL's kernel.
struct ncclComm {  // NOLINT(readability-identifier-naming)
 public:
  /// Held by every call. NCCL's calls on one communicator are not thread-safe, so overlapping is a misuse.
  class Call {
   public:
    explicit Call(ncclComm* communicator);
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

   private:
    ncclComm* communicator_;
  };

  ncclComm(std::uint64_t id, int rank, int size, int device, bool blocking);
  ~ncclComm();
  ncclComm(const ncclComm&) = delete;
  ncclComm& operator=(const ncclComm&) = delete;

  [[nodiscard]] int rank() const { return link_->fabric.rank(); }
  [[nodiscard]] int size() const { return link_->fabric.size(); }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool blocking() const { return blocking_; }

  /// The latched error, or ncclInProgress while there is a job.
  ncclResult_t poll();
  /// Whether a new call may be made. If not, that is latched as an error too.
  ncclResult_t admit();

  ncclResult_t connect();
  /// `calls` describe the kernel. They are made anew each time that it runs, which in a graph is more than once.
  ncclResult_t launch(std::vector<std::function<void(gradsync::sim::Exchange&)>> calls, cudaStream_t stream);
  ncclResult_t register_window(void* data, ncclWindow_t* window);
  ncclResult_t split(int color, int key, bool blocking, ncclComm** part);
  // These three wait for ever while a graph has a kernel of this communicator.
  ncclResult_t finalize();
  /// Waits until all ranks have let go.
  void close();
  /// Makes kernels exit as if they had finished, and waits for their stream to get there.
  void abort();

 private:
  /// What kernels use. They may outlive the communicator.
  struct Link {
    gradsync::sim::Fabric fabric;
    std::atomic<bool> aborted = false;
  };

  ncclResult_t start(gradsync::sim::Fault fault, std::function<bool()> job);

  [[nodiscard]] bool in_graph() const { return graph_token_.use_count() > 1; }

  std::shared_ptr<Link> link_;
  std::shared_ptr<void> graph_token_ = std::make_shared<int>();
  int device_;
  bool blocking_;
  std::atomic<bool> in_call_ = false;
  ncclResult_t error_ = ncclSuccess;
  /// Surfaces at the next poll, after the launch that caused it has been reported a success.
  ncclResult_t next_error_ = ncclSuccess;
  std::function<bool()> job_;
  std::uint64_t idle_polls_ = 0;
  gradsync::sim::Point last_kernel_;
  std::uint64_t splits_ = 0;
  /// The communicator being split off, until the caller is given it.
  std::unique_ptr<ncclComm> part_;
};
