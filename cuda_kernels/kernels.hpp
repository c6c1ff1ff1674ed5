#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "cuda_kernels/segment.hpp"

namespace gradsync::kernels {

enum class Type : std::uint8_t { f64, f32, f16, bf16, byte };

/// What happens to each element on its way. The types are equal, or one is f32 and the other has 16 bits.
struct Transform {
  Type from = Type::f32;
  Type to = Type::f32;
  /// Applied in f32 (f64 for f64), before the one rounding to `to`. Bytes cannot be scaled.
  double scale = 1;
  /// Finite values are held to this magnitude after scaling. Inf and NaN pass.
  double limit = std::numeric_limits<double>::infinity();
  /// In device memory, and optional. The scale and the limit are multiplied by `*weight`, and divided by `*total`
  /// unless that is 0.
  const double* weight = nullptr;
  const double* total = nullptr;
};

/// The table of segments travels as the kernel's argument, which CUDA limits to 32 KiB. In return a launch needs no
/// upload, and no memory that must outlive it.
inline constexpr std::size_t kSegmentsPerLaunch = 1000;

/// Packs, unpacks, scales in place or zeroes, in one launch for every `kSegmentsPerLaunch` segments.
cudaError_t copy_segments(std::span<const Segment> segments, const Transform& transform, cudaStream_t stream);

/// `result[i] = (terms[i] + terms[stride + i] + ...) / divisor * scale`, added left to right in f32 (f64 for f64)
/// and rounded once to nearest even.
struct OrderedSum {
  const void* terms = nullptr;
  std::size_t term_count = 0;
  std::size_t stride = 0;
  void* result = nullptr;
  std::size_t count = 0;
  double divisor = 1;
  double scale = 1;
  /// In device memory, and optional. Each term is multiplied by its weight in f64 and rounded, before it is added.
  const double* weights = nullptr;
  /// Likewise optional. Unless it is 0, the sum is divided by it in f64, in place of `divisor`.
  const double* total = nullptr;
};

cudaError_t sum_in_order(const OrderedSum& sum, Type type, cudaStream_t stream);

/// Loads every kernel on the current device. CUDA would otherwise load one at its first launch, which may wait for
/// running kernels, and so for a collective that is waiting for this host.
cudaError_t load_kernels();

}  // namespace gradsync::kernels
