#pragma once

#include <cstddef>

namespace gradsync::kernels {

/// `count` elements to be copied. A null `from` stands for zeros. `from` may equal `to`, but no other overlap is
/// allowed. Both need only the alignment of one element.
struct Segment {
  const void* from = nullptr;
  void* to = nullptr;
  std::size_t count = 0;
};

}  // namespace gradsync::kernels
