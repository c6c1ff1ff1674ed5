// Generates gradient values, and checks reduced results against a serial reference. It shares no arithmetic with the
// library, so that a bug there cannot hide itself.
//
// The reference accumulates each rank's values in the gradient's dtype, sums the ranks in order in f32 (f64 for f64),
// divides, and rounds to the dtype. A deterministic reduction must match it bit for bit. Any other may add in another
// order and round once for each rank, so its error bound is ranks x (epsilon x mean magnitude + the smallest
// subnormal), where the mean is over the absolute values of the ranks' terms. A 16-bit wire type brings
// its own epsilon and subnormal. The 8-bit wire adds 1/63 of the mean of the ranks' largest magnitudes in the element's
// block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// What one hook call adds to a gradient: the trace's `values`, repeated, or else pseudo-random ones from `seed`.
struct Addend {
  std::span<const double> values;
  std::uint64_t seed = 0;
  /// The hook call, which for a sparse gradient says which rows the values fill.
  const TraceFiring* firing = nullptr;
};

/// Returns the numbers of an addend's rows in a table of `table_rows`: those of the trace, or else pseudo-random ones.
std::vector<std::int64_t> rows_of(const Addend& addend, std::int64_t table_rows);

/// For each parameter, its addends in order.
using Addends = std::vector<std::vector<Addend>>;

/// Appends an addend for each hook call of `pass`, seeded by `step` and `rank`.
void collect_addends(const TracePass& pass, std::uint64_t step, int rank, Addends& addends);

/// `count` elements of a gradient in host memory, starting at the gradient's element `begin`.
struct HostChunk {
  std::byte* data = nullptr;
  std::size_t begin = 0;
  std::size_t count = 0;
  DType dtype = DType::f32;
};

/// Adds each addend in turn, in the gradient's dtype. With `from_zero`, the chunk's old contents are ignored.
void accumulate(const HostChunk& chunk, std::span<const Addend> addends, bool from_zero);

struct Mismatches {
  std::uint64_t wrong = 0;
  /// The index, value and expected value of the first wrong element.
  std::size_t index = 0;
  double got = 0;
  double expected = 0;
};

/// Compares a result with the mean over the ranks of their addends' sums: bit for bit if `exact`, and otherwise within
/// the error bound above. With `weights`, one for each rank, the mean is weighted. `wire` is given if it is narrower
/// than the result's type, and with 8 bits the chunk must begin where a block does.
Mismatches compare(const HostChunk& result, std::span<const std::span<const Addend>> by_rank, bool exact,
                   std::span<const double> weights = {}, std::optional<DType> wire = {});

/// Compares the result of a sparse parameter bit for bit. Indices count in the whole table. A missing or extra row is
/// reported as NaN.
Mismatches compare_rows(const Parameter& parameter, std::span<const std::int64_t> indices, std::byte* values,
                        std::span<const std::span<const Addend>> by_rank, std::span<const double> weights);

}  // namespace gradsync::cli
