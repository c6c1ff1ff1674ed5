#pragma once

#include <array>
#include <optional>

#include <gradsync/process_group.hpp>

#include "comm/base/buffer.hpp"

namespace gradsync::detail {

inline const char* name_of(ReduceOp op) {
  static constexpr std::array kNames{"sum", "mean", "min", "max"};
  return kNames.at(static_cast<std::size_t>(op));
}

/// Where a backend adds up the ranks' contributions to an element, which are called its terms.
enum class Summation : std::uint8_t {
  /// The rank that owns an element receives its terms and adds them in the wide type, as the host backend does.
  at_owner,
  /// Partial sums travel from rank to rank, rounded to the wire type at each hop, as in NCCL's rings and trees.
  in_transit,
};

struct Arithmetic {
  ReduceOp op = ReduceOp::sum;
  double scale = 1;
  /// Makes every backend sum at the owner, in rank order.
  bool deterministic = false;
  /// The wire type that the caller asked for. `wire_type` decides which one is actually used.
  std::optional<DType> wire{};

  bool operator==(const Arithmetic&) const = default;
  [[nodiscard]] bool adds() const { return op == ReduceOp::sum || op == ReduceOp::mean; }
  [[nodiscard]] double divisor(int ranks) const { return op == ReduceOp::mean ? ranks : 1; }

  /// The type in which terms of `dtype` travel. Backends, statistics and the cost model all use this one rule.
  ///
  /// f32 is narrowed on request. 16-bit terms are widened only if they are summed in transit, since an owner sums in
  /// f32 anyway. bf16 is then widened on request, and f16 always: a mean in f16 would overflow if it were divided
  /// last, and lose small values if it were divided first.
  [[nodiscard]] DType wire_type(DType dtype, Summation summation) const {
    if (dtype == DType::f32) return wire.value_or(dtype);
    const bool in_transit = adds() && !deterministic && summation == Summation::in_transit;
    return in_transit && (dtype == DType::f16 || wire == DType::f32) ? wide_type(dtype) : dtype;
  }
};

}  // namespace gradsync::detail
