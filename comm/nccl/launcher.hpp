#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/nccl/checks.hpp"
#include "comm/nccl/reductions.hpp"

namespace gradsync::detail::nccl {

/// Turns an operation into kernels and NCCL calls on a stream of its own. One thread may use it at a time.
class Launcher {
 public:
  /// How to launch one operation. All but `may_block` must be the same on all ranks.
  struct Options {
    /// Avoids `ncclAvg`, which would rule out NVLS and is broken on a symmetric window.
    bool avoid_avg = false;
    /// If not null, this signature is compared across the ranks before the operation runs.
    const Signature* compared = nullptr;
    /// Whether to check afterwards that no rank aborted during the operation.
    bool confirmed = false;
    /// For an `op::StepToken`, this is the hash of the collectives since the last token.
    std::uint64_t history = 0;
    /// See `Communicator::launch`.
    bool may_block = false;
  };

  /// Uses the current device. With `captured`, all launches are captured into CUDA graphs.
  Launcher(const Context& context, const std::shared_ptr<Communicator>& communicator, std::shared_ptr<void> signals,
           const Tuning& tuning, bool captured);

  [[nodiscard]] Stream stream() const { return stream_.view(); }
  [[nodiscard]] cuda::Kernels& kernels() { return stream_.kernels(); }
  /// Throws if the device has an error to report. Any thread may call it.
  [[nodiscard]] bool idle() const { return stream_.idle() && pipeline_.idle(); }
  /// Empties the kernels' cache of uploaded segment tables. Call it only while idle, and never with `captured`.
  void forget_tables();

  /// Operations launched from now on start after the work that `stream` has been given so far.
  void wait_stream(Stream stream);
  /// Returns roughly how many entries of the launch queues the operation has taken.
  std::size_t launch(const Operation& operation, const Options& options, const Wait& wait);
  /// Collective. Connects and allocates for the operations of a step, and launches nothing.
  void warm_up(std::span<const Operation* const> operations, bool avoid_avg, const Wait& wait);

 private:
  void dispatch(const Operation& operation, const Options& options, const Label& label);
  void run(const op::Compute& compute);
  void run(const op::Allreduce& allreduce) { reductions_.launch(allreduce, options_.avoid_avg); }
  void run(const op::ReduceScatter& scatter) {
    scatter.for_each_type([&](const op::ReduceScatter& part) { reductions_.launch(part, options_.avoid_avg); });
  }
  void run(const op::AllgatherShards& gather);
  void run(const op::Allgather& gather);
  void run(const op::Alltoall& exchange);
  void run(const op::Broadcast& broadcast);
  void run(const op::Send& send) { run_messages(with_peer(send.buffers, send.peer), {}); }
  void run(const op::Recv& recv) { run_messages({}, with_peer(recv.buffers, recv.peer)); }
  void run(const op::Exchange& exchange);
  /// The comparison of signatures, which comes first, is all that a barrier takes.
  void run(const op::Barrier& /*barrier*/) {}
  void run(const op::Norm& norm);
  void run(const op::StepToken& token) { checks_.check_step(token, options_.history, label_); }
  std::span<const PeerBuffer> with_peer(std::span<const Buffer> buffers, int peer);
  void run_messages(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> recvs);
  void launch_messages(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> recvs);

  CommStream stream_;
  Pipeline pipeline_;
  Packer packer_;
  Reductions reductions_;
  Checks checks_;
  cuda::Event event_;
  std::size_t unpacked_bytes_;
  /// These two describe the operation that is being launched.
  Options options_;
  Label label_;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<Buffer> packed_;
  Partition packed_partition_;
  std::vector<PeerBuffer> messages_;
  Shards shards_;
  op::Allreduce subtotals_{{.dtype = DType::f64}};
};

}  // namespace gradsync::detail::nccl
