#include "comm/rpc/device_context.hpp"

#include <array>
#include <cstring>
#include <new>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"
#include "comm/device/current_stream.hpp"
#include "comm/device/device_checks.hpp"
#include "comm/device/host/memory.hpp"
#include "comm/device/host/reduce.hpp"
#include "comm/rpc/pool.hpp"

namespace gradsync::detail::remote {
namespace {

std::shared_ptr<void> allocate_host_block(std::size_t size_bytes) {
  // Blocks of 2 MiB or more are large enough to benefit from huge pages.
  if (size_bytes >= std::size_t{2} << 20) return host::allocate(size_bytes);
  static constexpr std::align_val_t kAlignment{64};
  return {::operator new(size_bytes, kAlignment), [](void* block) { ::operator delete(block, kAlignment); }};
}

class HostContext final : public DeviceContext {
 public:
  std::shared_ptr<void> allocate(std::size_t size_bytes, Stream /*stream*/) override { return host_buffer(size_bytes); }
  void move_to_stream(Tensor& tensor, Stream stream) override { tensor.stream = stream; }

  void add(const Buffer& a, const Buffer& b, void* sum, Stream /*stream*/) override {
    const std::array<const void*, 2> terms{a.data, b.data};
    host::reduce({.sources = terms, .from = a.dtype, .destinations = {&sum, 1}, .to = a.dtype, .count = a.count});
  }

  void run_on_device(const std::function<void()>& work) override { work(); }

  void stage(const Tensor& tensor, bool may_change, Packet& packet) override {
    const std::size_t length = size_bytes(tensor.buffer);
    if (!may_change && length > kMaxInlineBytes) {
      return packet.payloads.push_back({tensor.buffer.data, length, tensor.owner, true});
    }
    const std::shared_ptr<void> copy = host_buffer(length);
    if (length > 0) std::memcpy(copy.get(), tensor.buffer.data, length);
    packet.payloads.push_back({copy.get(), length, copy});
  }

  std::shared_ptr<void> host_buffer(std::size_t size_bytes) override { return pool_->take(size_bytes); }

  Tensor unstage(const TensorInfo& description, const Payload& received) override {
    return {{received.data, description.count, description.dtype}, received.owner, description.shape, Stream()};
  }

 private:
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(allocate_host_block, std::size_t{256} << 20);
};

}  // namespace

#if !GRADSYNC_HAS_CUDA
std::shared_ptr<DeviceContext> make_cuda_context(Device device, Timeout /*timeout*/) {
  reject("{} cannot be used: this gradsync was built without CUDA", describe(device));
}
#endif

DeviceContexts::DeviceContexts(Timeout timeout) : timeout_(timeout), host_(std::make_shared<HostContext>()) {}

DeviceContext& DeviceContexts::of(Device device) {
  if (device.is_host()) return *host_;
  std::unique_lock lock(mutex_);
  if (const auto found = devices_.find(device.index()); found != devices_.end()) return *found->second;
  // Initialising a device is slow, and the progress thread needs the lock meanwhile to release other devices' memory.
  lock.unlock();
  const std::shared_ptr<DeviceContext> made = make_cuda_context(device, timeout_);
  lock.lock();
  return *devices_.try_emplace(device.index(), made).first->second;
}

Tensor DeviceContexts::allocate(std::size_t count, DType dtype, Device device) {
  DeviceContext& context = of(device);
  const Stream stream = current_stream(device);
  require_plain_stream("allocate", device, stream);
  const std::shared_ptr<void> memory = context.allocate(count * size_of(dtype), stream);
  return {.buffer = {memory.get(), count, dtype, device}, .owner = memory, .stream = stream};
}

void DeviceContexts::check_tensor(std::string_view what, Tensor& tensor) {
  const Device device = tensor.buffer.device;
  check_buffer(what, tensor.buffer);
  of(device);
  check_address(what, tensor.buffer);
  tensor.stream = tensor.stream.value_or(current_stream(device));
  require_plain_stream(what, device, *tensor.stream);
}

void DeviceContexts::to_current_stream(Tensor& tensor) {
  const Device device = tensor.buffer.device;
  const Stream stream = current_stream(device);
  require_plain_stream("receiving a tensor", device, stream);
  of(device).move_to_stream(tensor, stream);
}

void DeviceContexts::release_finished() {
  std::unique_lock lock(mutex_);
  const auto devices = devices_;
  lock.unlock();
  for (const auto& [index, context] : devices) context->release_finished();
}

void require_plain_stream(std::string_view what, Device device, Stream stream) {
  if (device.is_host()) return;
  if (is_per_thread(stream)) reject("{}: cudaStreamPerThread cannot be used, since other threads carry on", what);
  if (is_captured(device, stream)) reject("{}: calls cannot be captured into a CUDA graph", what);
}

}  // namespace gradsync::detail::remote
