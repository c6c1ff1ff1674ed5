#pragma once

#include <cstddef>

#include <gradsync/nccl.hpp>

namespace gradsync::detail::nccl {

/// Equal on all ranks. Tests shrink these to reach every path with little data.
struct Tuning {
  /// The scratch memory of the packed modes. With the rest, it keeps a group within 64 MiB; and it holds a 16-bit
  /// bucket of the default size, with the gradient that closed it, after widening.
  std::size_t scratch_bytes = std::size_t{57} << 20;
  /// From this size on, a buffer is moved where it lies instead of being packed with others.
  std::size_t unpacked_bytes = std::size_t{512} << 10;
  /// The scratch memory for packing small buffers, which is all that the other modes need.
  std::size_t small_scratch_bytes = std::size_t{4} << 20;
};

}  // namespace gradsync::detail::nccl
