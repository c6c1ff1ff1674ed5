#include "comm/group/operation.hpp"

#include <array>
#include <limits>

#include "comm/base/reject.hpp"

namespace gradsync::detail {

const char* name_of(Kind kind) {
  static constexpr std::array kNames{"allreduce",
                                     "broadcast",
                                     "allgather",
                                     "reduce_scatter",
                                     "alltoall",
                                     "send",
                                     "recv",
                                     "barrier",
                                     "reduce_scatter of shards",
                                     "allgather of shards",
                                     "norm",
                                     "step token",
                                     "local copy",
                                     "digest"};
  return kNames.at(static_cast<std::size_t>(kind));
}

const char* name_of(ReduceOp op) {
  static constexpr std::array kNames{"sum", "mean", "min", "max"};
  return kNames.at(static_cast<std::size_t>(op));
}

std::size_t total_count(std::span<const Buffer> buffers) {
  std::size_t count = 0;
  for (const Buffer& buffer : buffers) count += buffer.count;
  return count;
}

std::string describe(Device device) {
  return device.is_host() ? "the host" : fmt::format("CUDA device {}", device.index());
}

void check_buffer(std::string_view what, const Buffer& buffer) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 48;
  const std::size_t width = size_of(buffer.dtype);
  if (buffer.count > kMostBytes / width) reject("{}: {} elements are more than any memory holds", what, buffer.count);
  if (buffer.count > 0 && buffer.data == nullptr) reject("{}: the pointer to {} elements is null", what, buffer.count);
  if (reinterpret_cast<std::uintptr_t>(buffer.data) % width != 0) {
    reject("{}: the address {} is not aligned for {}", what, buffer.data, name_of(buffer.dtype));
  }
}

}  // namespace gradsync::detail
