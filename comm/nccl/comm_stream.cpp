#include "comm/nccl/comm_stream.hpp"

namespace gradsync::detail::nccl {

CommStream::CommStream(Context context, std::shared_ptr<Communicator> communicator, bool captured)
    : context_(std::move(context)),
      communicator_(std::move(communicator)),
      kernels_(context_.device, context_.timeout, view(), communicator_->settings().max_kernel_blocks, captured) {
  // After a failure this object may be leaked on purpose, and it must not keep the monitor's thread alive.
  context_.monitor = nullptr;
}

void CommStream::begin_operation(const Mode& mode) {
  mode_ = mode;
  // Every operation queues a wait for the caller's stream, writes of two progress counters, and an event.
  queue_entries_ = 4;
}

void CommStream::add_all_to_all(const Buffer& first_sent, std::size_t stride, void* received) {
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

void CommStream::launch() {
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

void CommStream::copy(std::span<const Segment> segments, DType dtype, const kernels::Transform& transform) {
  if (!mode_.dry_run) kernels_.copy(segments, dtype, dtype, transform);
}

}  // namespace gradsync::detail::nccl
