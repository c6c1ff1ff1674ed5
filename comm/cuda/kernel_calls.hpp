// The kernels, in the terms of comm/.
#pragma once

#include <memory>
#include <span>

#include "comm/backend.hpp"
#include "comm/cuda/runtime.hpp"
#include "cuda_kernels/kernels.hpp"

namespace gradsync::detail::cuda {

/// For floating-point types.
kernels::Type kernel_type(DType dtype);

/// `dtype` takes the place of the types in `transform`. Only floating-point types can be scaled or limited.
void copy_segments(std::span<const Segment> segments, DType dtype, Stream stream, kernels::Transform transform = {});

/// Device memory that is zero on return. The zeroing runs on a stream of its own, so it waits for nothing else.
std::shared_ptr<void> allocate_zeroed(std::size_t size_bytes, const Context& context);

}  // namespace gradsync::detail::cuda
