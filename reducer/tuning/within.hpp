#pragma once

namespace gradsync::detail {

/// False for NaN.
constexpr bool within(double value, double least, double most) { return value >= least && value <= most; }

}  // namespace gradsync::detail
