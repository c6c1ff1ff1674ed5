#pragma once

#include <cstddef>

#include <gradsync/nccl.hpp>

namespace gradsync::detail::nccl {

/// These sizes must be equal on all ranks. Tests shrink them to reach every path with little data.
struct Tuning {
  /// The large scratch memory, for packed reductions. This size keeps a group's total within 64 MiB, and holds a
  /// default 16-bit bucket widened to f32, including the gradient that took it over its limit.
  std::size_t scratch_bytes = std::size_t{57} << 20;
  /// From this size on, a buffer is moved where it lies instead of being packed with others.
  std::size_t unpacked_bytes = std::size_t{512} << 10;
  /// The small scratch memory, which suffices when only small buffers are packed.
  std::size_t small_scratch_bytes = std::size_t{4} << 20;
};

}  // namespace gradsync::detail::nccl
