#include "comm/host/device_bridge.hpp"

#include <list>
#include <mutex>

#include "comm/device/cuda/kernel_calls.hpp"
#include "comm/group/cuda_memory.hpp"

namespace gradsync::detail::host {
namespace {

// The stream `producers_` only waits for the caller's streams, and the worker polls events on it. If the copy stream
// waited for them itself, the copies of one bucket would queue up behind the gradients of all the later ones.
class CudaBridge final : public DeviceBridge {
 public:
  CudaBridge(Context context, std::size_t pinned_bytes)
      : context_(std::move(context)), pinned_(cuda::allocate_pinned(pinned_bytes, context_.device, context_.timeout)) {}

  void wait_stream(Stream stream) override {
    const cuda::DeviceScope scope(context_.device);
    const std::lock_guard lock(mutex_);
    event_.record(stream);
    event_.make_stream_wait(producers_.view());
  }

  void mark() override {
    const cuda::DeviceScope scope(context_.device);
    const std::lock_guard lock(mutex_);
    if (spare_marks_.empty()) spare_marks_.emplace_back();
    spare_marks_.front().record(producers_.view());
    marks_.splice(marks_.end(), spare_marks_, spare_marks_.begin());
  }

  std::shared_ptr<void> allocate(std::size_t size_bytes, Memory memory) override {
    if (memory != Memory::mapped) return cuda::allocate_zeroed(size_bytes, context_);
    const cuda::DeviceScope scope(context_.device);
    return cuda::allocate_pinned(size_bytes, context_.device, context_.timeout);
  }

  void adopt_thread() override { cuda::adopt_thread(context_.device); }

  void await_mark(const Wait& wait) override {
    await(wait, "has not finished the work that comes first", [&] {
      const std::lock_guard lock(mutex_);
      if (!marks_.front().reached()) return false;
      spare_marks_.splice(spare_marks_.end(), marks_, marks_.begin());
      return true;
    });
  }

  [[nodiscard]] std::byte* pinned() const override { return static_cast<std::byte*>(pinned_.get()); }

  void copy(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    cuda::check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, copies_.get()), "cudaMemcpyAsync");
  }

  LocalWork& local_work() override { return kernels_; }

  void flush(const Wait& wait) override {
    await(wait, "has not finished a copy", [&] { return copies_.idle(); });
  }

  bool drain() noexcept override {
    return poll_until(Clock::now() + kGrace, [&] { return cudaStreamQuery(copies_.get()) != cudaErrorNotReady; });
  }

 private:
  template <class Ready>
  void await(const Wait& wait, std::string_view complaint, Ready ready) const {
    if (wait.until(ready)) return;
    wait.time_out(fmt::format("the device of rank {} {}", context_.rank, complaint), {context_.rank});
  }

  Context context_;
  std::shared_ptr<void> pinned_;
  cuda::OwnedStream producers_;
  cuda::OwnedStream copies_;
  cuda::Kernels kernels_{context_.device, context_.timeout, copies_.view()};
  std::mutex mutex_;
  cuda::Event event_;
  std::list<cuda::Event> marks_;
  std::list<cuda::Event> spare_marks_;
};

}  // namespace

std::unique_ptr<DeviceBridge> make_device_bridge(const Context& context, std::size_t pinned_bytes) {
  const cuda::DeviceScope scope(context.device);
  return std::make_unique<CudaBridge>(context, pinned_bytes);
}

}  // namespace gradsync::detail::host
