#include "tools/cli/common/memory.hpp"

#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <new>
#include <string>

#if GRADSYNC_HAS_CUDA
#include "tools/cli/common/cuda_check.hpp"
#endif

namespace gradsync::cli {
namespace {

std::shared_ptr<std::byte> allocate_ordinary(std::size_t size_bytes) {
  return {static_cast<std::byte*>(::operator new(size_bytes)), [](std::byte* data) { ::operator delete(data); }};
}

}  // namespace

double host_memory_bytes() {
  const double machine = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  double container = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> container ? std::min(machine, container) : machine;
}

int gpu_count() {
  int count = 0;
#if GRADSYNC_HAS_NCCL
  if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
#endif
  return count;
}

std::uint64_t gpu_identity(Device device) {
  if (device.is_host()) return 0;
  std::array<char, 64> bus{};
#if GRADSYNC_HAS_CUDA
  check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), device.index()), "cudaDeviceGetPCIBusId");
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
  staging_ = allocate_host(kChunkBytes);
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
