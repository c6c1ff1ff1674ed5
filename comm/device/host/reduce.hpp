#pragma once

#include <cstddef>
#include <span>

#include <gradsync/process_group.hpp>

namespace gradsync::detail::host {

/// Combines the sources element by element and writes the result to every destination, in one pass.
///
/// Sums are formed left to right in the wide type, divided in f64, scaled, and rounded once to `to`. The two types are
/// equal, or one is the wide type of the other. A destination may be one of the sources; other overlaps are not
/// allowed.
struct Reduction {
  std::span<const void* const> sources{};
  DType from = DType::f32;
  std::span<void* const> destinations{};
  DType to = DType::f32;
  std::size_t count = 0;
  /// `mean` is treated as `sum`, so the caller must set `divisor` to get a mean.
  ReduceOp op = ReduceOp::sum;
  double divisor = 1;
  double scale = 1;
  /// Empty, or one weight for each source. A term is multiplied by its weight in f64, and rounded to the wide type.
  std::span<const double> weights{};
};

void reduce(const Reduction& reduction);

/// Copies `from`, rounding to nearest even or widening if `dtype` is not its own.
void convert(const Buffer& from, void* to, DType dtype);

/// Sums the squares in f64. The order of additions depends only on the count, so every CPU gives the same bits.
double sum_squares(const Buffer& buffer);

}  // namespace gradsync::detail::host
