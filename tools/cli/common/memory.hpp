#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <gradsync/parameter.hpp>
#include <gradsync/stream.hpp>

#include "tools/cli/common/serial_reference.hpp"

namespace gradsync::cli {

/// The machine's, or the container's if that has less.
double host_memory_bytes();

/// How many GPUs this process can use with NCCL.
int gpu_count();
/// A number for the first of them that is the same in every process of this host, whichever GPUs it may see.
std::uint64_t first_gpu_identity();

/// A rank's way to its gradients, on the host or on a GPU. It stands in for the training framework's allocator and
/// compute stream.
class Memory {
 public:
  enum class Access : std::uint8_t { read, write, update };

  explicit Memory(Device device);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return Stream(stream_.get()); }

  /// An ordinary allocation on the device.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t size_bytes) const;
  /// Host memory that `copy` can use without blocking.
  [[nodiscard]] std::shared_ptr<std::byte> allocate_host(std::size_t size_bytes) const;

  /// On a GPU it runs on the stream, and has finished after `wait`.
  void copy(void* to, const void* from, std::size_t size_bytes) const;
  void wait() const;

  /// Shows a gradient to `visit` as stretches of host memory, so that no second copy of it is ever held.
  template <class Visit>
  void for_each_stretch(const Gradient& gradient, Access access, Visit visit) const {
    const std::size_t width = size_of(gradient.dtype);
    for (std::size_t begin = 0; begin < gradient.count; begin += kStretchBytes / width) {
      std::byte* home = static_cast<std::byte*>(gradient.data) + (begin * width);
      const Stretch stretch{bounce_ ? bounce_.get() : home, begin,
                            std::min(kStretchBytes / width, gradient.count - begin), gradient.dtype};
      if (bounce_ && access != Access::write) copy(stretch.data, home, stretch.count * width);
      wait();
      visit(stretch);
      if (bounce_ && access != Access::read) copy(home, stretch.data, stretch.count * width);
    }
  }

 private:
  static constexpr std::size_t kStretchBytes = std::size_t{4} << 20;

  Device device_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<std::byte> bounce_;
};

}  // namespace gradsync::cli
