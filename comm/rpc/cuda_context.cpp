// RPC stages device tensors through pinned host memory. It does not use NCCL, whose sends must match in order and block
// the GPU while calls come in any order. A second communicator can also deadlock beside a Reducer's.
#include <algorithm>
#include <deque>
#include <limits>
#include <map>

#include "comm/base/reject.hpp"
#include "comm/device/cuda/kernel_calls.hpp"
#include "comm/health/failure.hpp"
#include "comm/rpc/device_context.hpp"
#include "comm/rpc/disposal.hpp"
#include "comm/rpc/pool.hpp"

namespace gradsync::detail::remote {
namespace {

class CudaContext final : public DeviceContext, public std::enable_shared_from_this<CudaContext> {
 public:
  /// `device` must be the current CUDA device.
  CudaContext(Device device, Timeout timeout)
      : device_(device),
        memory_(pool_of(cuda::allocate_device, timeout)),
        pinned_(pool_of(cuda::allocate_pinned, timeout)) {
    cuda::check(kernels::load_kernels(), "loading the kernels");
  }

  ~CudaContext() override {
    // Memory that a stream may still be using cannot be freed safely, so it is leaked.
    for (auto& [stream, pending] : pending_) {
      for (PendingRelease& one : pending) {
        if (!is_finished(one)) keep_forever(std::move(one.owner));
      }
    }
  }

  std::shared_ptr<void> allocate(std::size_t size_bytes, Stream stream) override {
    const cuda::DeviceScope scope(device_);
    release_finished();
    return in_use_on(stream, memory_->take(size_bytes));
  }

  void move_to_stream(Tensor& tensor, Stream stream) override {
    const cuda::DeviceScope scope(device_);
    if (tensor.stream != stream) order(stream_of(tensor), stream);
    tensor.stream = stream;
    const DeferredRelease* guard = std::get_deleter<DeferredRelease>(tensor.owner);
    if (!has_owner(tensor) || (guard != nullptr && guard->stream == stream)) return;
    tensor.owner = in_use_on(stream, guard != nullptr ? tensor.owner : Disposal::foreign(tensor.owner));
  }

  void add(const Buffer& a, const Buffer& b, void* sum, Stream stream) override {
    const cuda::DeviceScope scope(device_);
    const kernels::OrderedSum terms{
        .terms = a.data, .term_count = 2, .result = sum, .count = a.count, .last_term = b.data};
    cuda::check(kernels::sum_in_order(terms, cuda::kernel_type(a.dtype), {cuda::native(stream)}), "adding gradients");
  }

  void run_on_device(const std::function<void()>& work) override {
    const cuda::DeviceScope scope(device_);
    work();
  }

  void stage(const Tensor& tensor, bool may_change, Packet& packet) override {
    const cuda::DeviceScope scope(device_);
    const std::size_t length = size_bytes(tensor.buffer);
    const std::shared_ptr<void> staged = host_buffer(length);
    const Stream producer = stream_of(tensor);
    const std::shared_ptr<Outbound> lease = outbound_for(producer);
    const Stream outbound = lease->stream.view();
    order(producer, outbound);
    copy(staged.get(), tensor.buffer.data, length, outbound);
    if (may_change) order(outbound, producer);
    if (!packet.on_copied) packet.on_copied = std::make_shared<OnRelease>();
    release_after(outbound, std::make_shared<std::vector<std::shared_ptr<void>>>(
                                std::vector<std::shared_ptr<void>>{tensor.owner, staged, lease, packet.on_copied}));
    packet.payloads.push_back({staged.get(), length, staged});
  }

  std::shared_ptr<void> host_buffer(std::size_t size_bytes) override {
    const cuda::DeviceScope scope(device_);
    return pinned_->take(size_bytes);
  }

  Tensor unstage(const TensorInfo& description, const Payload& received) override {
    const cuda::DeviceScope scope(device_);
    const Stream inbound = inbound_.view();
    const std::shared_ptr<void> memory = allocate(received.size_bytes, inbound);
    copy(memory.get(), received.data, received.size_bytes, inbound);
    release_after(inbound, received.owner);
    return {{memory.get(), description.count, description.dtype, device_}, memory, description.shape, inbound};
  }

  void release_finished() override {
    // The owners are destroyed after the lock is released, since a deleter may call `release_after` for another stream.
    std::vector<std::shared_ptr<void>> done;
    const std::lock_guard lock(mutex_);
    for (auto stream = pending_.begin(); stream != pending_.end();) {
      std::deque<PendingRelease>& pending = stream->second;
      for (; !pending.empty() && pending.front().event.reached(); pending.pop_front()) {
        done.push_back(std::move(pending.front().owner));
        spare_events_.push_back(std::move(pending.front().event));
      }
      stream = pending.empty() ? pending_.erase(stream) : std::next(stream);
    }
  }

 private:
  /// A stream for device-to-host copies. It serves one producer stream at a time, so a slow producer delays no other.
  struct Outbound {
    cuda::OwnedStream stream;
    Stream producer;
  };

  struct PendingRelease {
    cuda::Event event;
    std::shared_ptr<void> owner;
  };

  /// A deleter that keeps `held` alive until `stream` has finished its queued work, like PyTorch's `record_stream`.
  struct DeferredRelease {
    std::weak_ptr<CudaContext> context;
    Stream stream;
    std::shared_ptr<void> held;

    void operator()(void* /*data*/) {
      const std::shared_ptr<void> released = std::move(held);
      if (const auto alive = context.lock()) alive->release_after(stream, released);
    }
  };

  std::shared_ptr<Pool> pool_of(decltype(&cuda::allocate_device) allocate, Timeout timeout) const {
    return std::make_shared<Pool>(
        [=, device = device_](std::size_t size_bytes) { return allocate(size_bytes, device, timeout); },
        std::numeric_limits<std::size_t>::max());
  }

  static bool is_finished(const PendingRelease& pending) {
    try {
      return pending.event.reached();
    } catch (const std::exception&) {
      return false;
    }
  }

  static void copy(void* to, const void* from, std::size_t size_bytes, Stream stream) {
    if (size_bytes == 0) return;
    cuda::check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, cuda::native(stream)), "cudaMemcpyAsync");
  }

  void order(Stream first, Stream then) {
    const std::lock_guard lock(mutex_);
    ordering_.record(first);
    ordering_.make_stream_wait(then);
  }

  std::shared_ptr<Outbound> outbound_for(Stream producer) {
    const std::lock_guard lock(mutex_);
    auto found = std::ranges::find(outbounds_, producer, &Outbound::producer);
    if (found == outbounds_.end()) found = std::ranges::find(outbounds_, 1, &std::shared_ptr<Outbound>::use_count);
    const std::shared_ptr<Outbound>& lease =
        found == outbounds_.end() ? outbounds_.emplace_back(std::make_shared<Outbound>()) : *found;
    lease->producer = producer;
    return lease;
  }

  /// Holds `owner` until `stream` has done the work that it has been given so far.
  void release_after(Stream stream, const std::shared_ptr<void>& owner) noexcept {
    try {
      const cuda::DeviceScope scope(device_);
      const std::lock_guard lock(mutex_);
      if (spare_events_.empty()) spare_events_.emplace_back();
      spare_events_.back().record(stream);
      pending_[stream.handle()].push_back({std::move(spare_events_.back()), owner});
      spare_events_.pop_back();
    } catch (const std::exception&) {
      keep_forever(owner);
    }
  }

  std::shared_ptr<void> in_use_on(Stream stream, const std::shared_ptr<void>& owner) {
    return {owner.get(), DeferredRelease{weak_from_this(), stream, owner}};
  }

  Device device_;
  std::shared_ptr<Pool> memory_;
  std::shared_ptr<Pool> pinned_;
  cuda::OwnedStream inbound_;

  std::mutex mutex_;
  cuda::Event ordering_;
  std::vector<cuda::Event> spare_events_;
  std::vector<std::shared_ptr<Outbound>> outbounds_;
  /// For each stream, the owners that wait for it, oldest first.
  std::map<void*, std::deque<PendingRelease>> pending_;
};

}  // namespace

std::shared_ptr<DeviceContext> make_cuda_context(Device device, Timeout timeout) {
  if (device.index() < 0) reject("there is no {}", describe(device));
  cuda::require_device(describe(device), device.index());
  const cuda::DeviceScope scope(device);
  return std::make_shared<CudaContext>(device, timeout);
}

}  // namespace gradsync::detail::remote
