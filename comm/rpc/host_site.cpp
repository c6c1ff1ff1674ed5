#include <array>
#include <cstring>
#include <new>

#include "comm/host/memory.hpp"
#include "comm/host/reduce.hpp"
#include "comm/rpc/pool.hpp"
#include "comm/rpc/site.hpp"

namespace gradsync::detail::remote {
namespace {

std::shared_ptr<void> allocate_host_block(std::size_t size_bytes) {
  // From here on, huge pages pay.
  if (size_bytes >= std::size_t{2} << 20) return host::allocate(size_bytes);
  static constexpr std::align_val_t kAlignment{64};
  return {::operator new(size_bytes, kAlignment), [](void* block) { ::operator delete(block, kAlignment); }};
}

class HostSite final : public Site {
 public:
  std::shared_ptr<void> allocate(std::size_t size_bytes, Stream /*stream*/) override { return landing(size_bytes); }
  void hand_over(Tensor& tensor, Stream stream) override { tensor.stream = stream; }

  void add(const Buffer& a, const Buffer& b, void* sum, Stream /*stream*/) override {
    const std::array<const void*, 2> terms{a.data, b.data};
    host::reduce({.sources = terms, .from = a.dtype, .destinations = {&sum, 1}, .to = a.dtype, .count = a.count});
  }

  void visit(const std::function<void()>& work) override { work(); }

  Part send_off(const Tensor& tensor) override {
    const std::size_t length = size_bytes(tensor.buffer);
    if (has_owner(tensor) || length == 0) return {tensor.buffer.data, length, tensor.owner};
    const std::shared_ptr<void> copy = landing(length);
    std::memcpy(copy.get(), tensor.buffer.data, length);
    return {copy.get(), length, copy};
  }

  std::shared_ptr<void> landing(std::size_t size_bytes) override { return pool_->take(size_bytes); }

  Tensor take_in(const Description& description, const Part& landed) override {
    return {{landed.data, description.count, description.dtype}, landed.owner, description.shape, Stream()};
  }

  bool sweep() override { return true; }

 private:
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(allocate_host_block, std::size_t{256} << 20);
};

}  // namespace

std::shared_ptr<Site> make_host_site() { return std::make_shared<HostSite>(); }

}  // namespace gradsync::detail::remote
