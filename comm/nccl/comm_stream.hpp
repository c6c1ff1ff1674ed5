#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/device/cuda/kernel_calls.hpp"
#include "comm/group/cuda_memory.hpp"
#include "comm/group/operation.hpp"
#include "comm/nccl/communicator.hpp"

namespace gradsync::detail::nccl {

/// NCCL adds partial sums as they travel between ranks, except in a group of one rank, where nothing travels.
inline Summation summation_on(std::size_t ranks) { return ranks > 1 ? Summation::in_transit : Summation::at_owner; }

/// The stream that NCCL runs on, and the means to put NCCL calls and kernels on it. One thread may use it at a time.
class CommStream {
 public:
  struct Mode {
    const Wait* wait = nullptr;
    /// In a dry run NCCL only sets up its connections, and no kernel is launched.
    bool dry_run = false;
    /// See `Communicator::launch`.
    bool may_block = false;
  };

  /// Uses the current device. With `captured`, all launches are captured into CUDA graphs.
  CommStream(Context context, std::shared_ptr<Communicator> communicator, bool captured)
      : context_(std::move(context)),
        communicator_(std::move(communicator)),
        kernels_(context_.device, context_.timeout, view(), communicator_->settings().max_kernel_blocks, captured) {
    // After a failure this object may be leaked on purpose, and it must not keep the monitor's thread alive.
    context_.monitor = nullptr;
  }

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(context_.size); }
  [[nodiscard]] std::size_t self() const { return static_cast<std::size_t>(context_.rank); }
  [[nodiscard]] Stream view() const { return stream_.view(); }
  [[nodiscard]] bool idle() const { return stream_.idle(); }
  [[nodiscard]] cuda::Kernels& kernels() { return kernels_; }
  [[nodiscard]] bool dry_run() const { return mode_.dry_run; }

  void begin_operation(const Mode& mode) {
    mode_ = mode;
    // Every operation queues a wait for the caller's stream, writes of two progress counters, and an event.
    queue_entries_ = 4;
  }

  /// Roughly how many entries of CUDA's launch queue and of NCCL's own the operation has taken so far.
  [[nodiscard]] std::size_t queue_entries() const { return queue_entries_; }

  /// Adds kernels beyond those that `launch` allows for.
  void count_kernels(std::size_t launches) { queue_entries_ += launches; }

  /// Adds a call to the next NCCL group, unless it has no elements.
  void add(const Call& call) {
    if (call.count > 0) calls_.push_back(call);
  }
  /// Adds the calls that send each rank r `first_sent.count` elements from `r * stride` on, and that receive as many
  /// from each into `received`, in rank order.
  void add_all_to_all(const Buffer& first_sent, std::size_t stride, void* received) {
    const ncclDataType_t type = nccl_type(first_sent.dtype);
    const std::size_t count = first_sent.count;
    for (int peer = 0; peer < context_.size; ++peer) {
      const std::size_t step_bytes = static_cast<std::size_t>(peer) * size_of(first_sent.dtype);
      add({.function = Call::Function::send,
           .from = bytes_of(first_sent) + (stride * step_bytes),
           .count = count,
           .type = type,
           .peer = peer});
      add({.function = Call::Function::recv,
           .to = static_cast<std::byte*>(received) + (count * step_bytes),
           .count = count,
           .type = type,
           .peer = peer});
    }
  }

  /// Launches the calls that have been added, as one NCCL group.
  void launch() {
    if (calls_.empty()) return;
    if (mode_.dry_run) {
      communicator_->connect(calls_, stream_.get(), context_, *mode_.wait);
    } else {
      communicator_->launch(calls_, stream_.get(), mode_.may_block, context_, *mode_.wait);
    }
    // This estimate includes the kernels or events before and after the NCCL launch.
    queue_entries_ += 4 + (calls_.size() / 4);
    calls_.clear();
  }

  void copy(std::span<const Segment> segments, DType dtype, const kernels::Transform& transform = {}) {
    if (!mode_.dry_run) kernels_.copy(segments, dtype, dtype, transform);
  }

 private:
  Context context_;
  std::shared_ptr<Communicator> communicator_;
  cuda::OwnedStream stream_;
  cuda::Kernels kernels_;
  Mode mode_;
  std::size_t queue_entries_ = 0;
  /// Kept between launches, so that a steady step allocates nothing.
  std::vector<Call> calls_;
};

}  // namespace gradsync::detail::nccl
