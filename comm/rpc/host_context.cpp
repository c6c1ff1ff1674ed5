#include <array>
#include <cstring>
#include <new>

#include "comm/device/host/memory.hpp"
#include "comm/device/host/reduce.hpp"
#include "comm/rpc/device_context.hpp"
#include "comm/rpc/pool.hpp"

namespace gradsync::detail::remote {
namespace {

std::shared_ptr<void> allocate_host_block(std::size_t size_bytes) {
  // From here on, huge pages pay.
  if (size_bytes >= std::size_t{2} << 20) return host::allocate(size_bytes);
  static constexpr std::align_val_t kAlignment{64};
  return {::operator new(size_bytes, kAlignment), [](void* block) { ::operator delete(block, kAlignment); }};
}

class HostContext final : public DeviceContext {
 public:
  std::shared_ptr<void> allocate(std::size_t size_bytes, Stream /*stream*/) override { return host_buffer(size_bytes); }
  void hand_over(Tensor& tensor, Stream stream) override { tensor.stream = stream; }

  void add(const Buffer& a, const Buffer& b, void* sum, Stream /*stream*/) override {
    const std::array<const void*, 2> terms{a.data, b.data};
    host::reduce({.sources = terms, .from = a.dtype, .destinations = {&sum, 1}, .to = a.dtype, .count = a.count});
  }

  void visit(const std::function<void()>& work) override { work(); }

  void stage(const Tensor& tensor, bool may_change, Packet& packet) override {
    const std::size_t length = size_bytes(tensor.buffer);
    if (!may_change && length > kMostInlineBytes) {
      return packet.parts.push_back({tensor.buffer.data, length, tensor.owner, true});
    }
    const std::shared_ptr<void> copy = host_buffer(length);
    if (length > 0) std::memcpy(copy.get(), tensor.buffer.data, length);
    packet.parts.push_back({copy.get(), length, copy});
  }

  std::shared_ptr<void> host_buffer(std::size_t size_bytes) override { return pool_->take(size_bytes); }

  Tensor unstage(const Description& description, const Part& received) override {
    return {{received.data, description.count, description.dtype}, received.owner, description.shape, Stream()};
  }

  bool sweep() override { return true; }

 private:
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(allocate_host_block, std::size_t{256} << 20);
};

}  // namespace

std::shared_ptr<DeviceContext> make_host_context() { return std::make_shared<HostContext>(); }

}  // namespace gradsync::detail::remote
