// The numbers of a replay: what each hook adds, and the serial reference for the result. None of it uses the library's
// arithmetic, so that the two can disagree.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// What one firing adds to a gradient: the trace's values, or else values made up from a seed.
struct Addend {
  std::span<const double> values;
  std::uint64_t seed = 0;
};

/// For each parameter, its addends in order.
using Addends = std::vector<std::vector<Addend>>;

/// Appends the firings of `pass`, as `rank` plays it at `step`.
void collect_addends(const TracePass& pass, std::uint64_t step, int rank, Addends& addends);

/// The elements of a gradient from number `begin` on, in host memory.
struct Stretch {
  std::byte* data = nullptr;
  std::size_t begin = 0;
  std::size_t count = 0;
  DType dtype = DType::f32;
};

/// Adds each addend in turn, in the gradient's own type. With `from_zero`, what the stretch holds is ignored.
void accumulate(const Stretch& stretch, std::span<const Addend> addends, bool from_zero);

struct Verdict {
  std::uint64_t wrong = 0;
  /// The first wrong element.
  std::size_t index = 0;
  double got = 0;
  double expected = 0;
};

/// Compares a result with the mean over the ranks of their addends' sums: bit for bit if `exact`, and otherwise within
/// ranks x (epsilon x mean magnitude + the smallest subnormal). With `weights`, by rank, it is the weighted mean.
Verdict compare(const Stretch& result, std::span<const std::span<const Addend>> by_rank, bool exact,
                std::span<const double> weights = {});

}  // namespace gradsync::cli
