#pragma once

#include <cstddef>

#include <gradsync/nccl.hpp>

namespace gradsync::detail::nccl {

/// Equal on all ranks.
struct Tuning {
  /// What one round of a rank-order reduction carries. The scratch memory is twice this. Tests shrink it to reach
  /// every path with little data.
  std::size_t round_bytes = std::size_t{16} << 20;
  /// From this size on, a buffer is moved where it lies instead of being packed with others.
  std::size_t unpacked_bytes = std::size_t{512} << 10;
};

}  // namespace gradsync::detail::nccl
