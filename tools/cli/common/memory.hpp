#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <gradsync/parameter.hpp>
#include <gradsync/sharding.hpp>
#include <gradsync/stream.hpp>

#include "tools/cli/common/serial_reference.hpp"

namespace gradsync::cli {

/// The machine's physical memory, or the container's limit if that is lower.
double host_memory_bytes();

/// How many GPUs this process can use with NCCL.
int gpu_count();
/// A hash of a GPU's PCI address, or 0 for the host. Processes on one host get the same value for the same GPU.
std::uint64_t gpu_identity(Device device);

/// Allocates and copies memory on the host or a GPU. It stands in for a training framework's allocator and compute
/// stream.
class Memory {
 public:
  enum class Access : std::uint8_t { read, write, update };

  explicit Memory(Device device);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return Stream(stream_.get()); }

  /// Allocates on `device()` with `new` or cudaMalloc, and not through the process group.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size_bytes) const;
  /// Allocates host memory that `copy` can use without blocking: pinned memory if the device is a GPU.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_host(std::size_t size_bytes) const;

  /// On a GPU the copy is asynchronous on `stream()`, and is complete after `wait`.
  void copy(void* to, const void* from, std::size_t size_bytes) const;
  void wait() const;
  /// Returns a copy of the buffer in host memory.
  template <class T>
  [[nodiscard]] std::vector<T> read(const Buffer& buffer) const {
    std::vector<T> values(buffer.count * size_of(buffer.dtype) / sizeof(T));
    if (!values.empty()) copy(values.data(), buffer.data, values.size() * sizeof(T));
    wait();
    return values;
  }

  /// Calls `visit` for each chunk of a gradient, or of its `part`, in host memory. GPU memory is staged a chunk at a
  /// time.
  template <class Visit>
  void for_each_chunk(const Gradient& gradient, Access access, Visit visit) const {
    for_each_chunk(gradient, {0, gradient.count}, access, visit);
  }
  template <class Visit>
  void for_each_chunk(const Gradient& gradient, Shard part, Access access, Visit visit) const {
    const std::size_t width = size_of(gradient.dtype);
    const std::size_t end = part.begin + part.count;
    for (std::size_t begin = part.begin; begin < end; begin += kChunkBytes / width) {
      std::byte* address = static_cast<std::byte*>(gradient.data) + (begin * width);
      const HostChunk chunk{staging_ ? staging_.get() : address, begin, std::min(kChunkBytes / width, end - begin),
                            gradient.dtype};
      if (staging_ && access != Access::write) copy(chunk.data, address, chunk.count * width);
      wait();
      visit(chunk);
      if (staging_ && access != Access::read) copy(address, chunk.data, chunk.count * width);
    }
  }

 private:
  static constexpr std::size_t kChunkBytes = std::size_t{4} << 20;

  Device device_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<std::byte> staging_;
};

}  // namespace gradsync::cli
