#include "tools/cli/memory.hpp"

#if GRADSYNC_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

#include <array>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

namespace gradsync::cli {
namespace {

#if GRADSYNC_HAS_CUDA
void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }
#endif

std::shared_ptr<std::byte> allocate_ordinary(std::size_t size_bytes) {
  return {static_cast<std::byte*>(::operator new(size_bytes)), [](std::byte* data) { ::operator delete(data); }};
}

}  // namespace

int gpu_count() {
  int count = 0;
#if GRADSYNC_HAS_NCCL
  if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
#endif
  return count;
}

std::uint64_t first_gpu_identity() {
  std::array<char, 64> bus{};
#if GRADSYNC_HAS_CUDA
  if (gpu_count() > 0) check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), 0), "cudaDeviceGetPCIBusId");
#endif
  return std::hash<std::string>()(bus.data());
}

Memory::Memory(Device device) : device_(device) {
#if GRADSYNC_HAS_CUDA
  if (device.is_host()) return;
  check(cudaSetDevice(device.index()), "cudaSetDevice");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  stream_ = {stream, cudaStreamDestroy};
  bounce_ = allocate_host(kStretchBytes);
#endif
}

std::shared_ptr<std::byte> Memory::allocate(std::size_t size_bytes) const {
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host()) {
    void* data = nullptr;
    check(cudaMalloc(&data, size_bytes), "cudaMalloc");
    return {static_cast<std::byte*>(data), cudaFree};
  }
#endif
  return allocate_ordinary(size_bytes);
}

std::shared_ptr<std::byte> Memory::allocate_host(std::size_t size_bytes) const {
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host()) {
    void* data = nullptr;
    check(cudaHostAlloc(&data, size_bytes, cudaHostAllocDefault), "cudaHostAlloc");
    return {static_cast<std::byte*>(data), cudaFreeHost};
  }
#endif
  return allocate_ordinary(size_bytes);
}

void Memory::copy(void* to, const void* from, std::size_t size_bytes) const {
  if (size_bytes == 0) return;
  if (device_.is_host()) std::memcpy(to, from, size_bytes);
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host())
    check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, native(stream())), "cudaMemcpyAsync");
#endif
}

void Memory::wait() const {
#if GRADSYNC_HAS_CUDA
  if (!device_.is_host()) check(cudaStreamSynchronize(native(stream())), "cudaStreamSynchronize");
#endif
}

}  // namespace gradsync::cli
