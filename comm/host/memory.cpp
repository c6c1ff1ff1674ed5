#include "comm/host/memory.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <system_error>

namespace gradsync::detail::host {

std::shared_ptr<void> allocate(std::size_t size_bytes) {
  void* data = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), fmt::format("allocating {} bytes", size_bytes));
  }
  return {data, [size_bytes](void* mapped) { munmap(mapped, size_bytes); }};
}

void copy_segments(std::span<const Segment> segments, DType dtype) {
  for (const Segment& segment : segments) {
    if (segment.count == 0 || segment.from == segment.to) continue;
    if (segment.from == nullptr) {
      std::memset(segment.to, 0, segment.count * size_of(dtype));
    } else {
      std::memcpy(segment.to, segment.from, segment.count * size_of(dtype));
    }
  }
}

}  // namespace gradsync::detail::host
