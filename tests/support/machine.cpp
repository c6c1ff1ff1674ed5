#include "tests/support/machine.hpp"

#if GRADSYNC_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace gradsync::test {

#if GRADSYNC_HAS_CUDA
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }

}  // namespace
#endif

int device_count() {
  int count = 0;
#if GRADSYNC_HAS_CUDA
  if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
#endif
  return count;
}

Machine::Machine(Device device) : device_(device), current_(device, new_stream()) {}

Stream Machine::new_stream() {
  if (device_.is_host()) return {};
#if GRADSYNC_HAS_CUDA
  check(cudaSetDevice(device_.index()));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  owned_.emplace_back(stream, cudaStreamDestroy);
#endif
  return Stream(owned_.back().get());
}

Buffer Machine::buffer(const Values& values, DType dtype) {
  const std::size_t size_bytes = (values.size() + 1) * size_of(dtype);
  if (device_.is_host()) owned_.emplace_back(std::malloc(size_bytes), std::free);
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host()) {
    void* data = nullptr;
    check(cudaMalloc(&data, size_bytes));
    owned_.emplace_back(data, cudaFree);
  }
#endif
  const Buffer made = part({owned_.back().get(), values.size() + 1, dtype, device_}, 1, values.size());
  write(made, values);
  return made;
}

void Machine::copy_bytes(void* to, const void* from, std::size_t size_bytes, [[maybe_unused]] Stream stream) const {
  if (size_bytes == 0) return;
  if (device_.is_host()) std::memcpy(to, from, size_bytes);
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host()) check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, native(stream)));
#endif
}

void Machine::write(const Buffer& buffer, const Values& values) const {
  if (values.size() != buffer.count) throw std::logic_error("the values do not fit the buffer");
  const auto bytes = encode(values, buffer.dtype);
  copy_bytes(buffer.data, bytes.data(), bytes.size(), current_stream(device_));
  wait(current_stream(device_));
}

Values Machine::read(const Buffer& buffer, std::optional<Stream> stream) const {
  std::vector<std::byte> bytes(buffer.count * size_of(buffer.dtype));
  copy_bytes(bytes.data(), buffer.data, bytes.size(), stream.value_or(current_stream(device_)));
  wait(stream.value_or(current_stream(device_)));
  return decode(bytes, buffer.dtype);
}

void Machine::copy(const Buffer& to, const Buffer& from, std::optional<Stream> stream) const {
  copy_bytes(to.data, from.data, to.count * size_of(to.dtype), stream.value_or(current_stream(device_)));
}

bool Machine::idle([[maybe_unused]] Stream stream) const {
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host()) return cudaStreamQuery(native(stream)) == cudaSuccess;
#endif
  return device_.is_host();
}

void Machine::wait([[maybe_unused]] Stream stream) const {
  if (device_.is_host()) return;
#if GRADSYNC_HAS_CUDA
  check(cudaStreamSynchronize(native(stream)));
#endif
}

Gate::Gate([[maybe_unused]] Stream stream) {
#if GRADSYNC_HAS_CUDA
  const auto hold = [](void* opened) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(opened))->wait();
  };
  check(cudaLaunchHostFunc(native(stream), hold, new std::future(opening_->get_future())));
#endif
}

Buffer part(const Buffer& buffer, std::size_t first, std::size_t count) {
  return {static_cast<std::byte*>(buffer.data) + (first * size_of(buffer.dtype)), count, buffer.dtype, buffer.device};
}

}  // namespace gradsync::test
