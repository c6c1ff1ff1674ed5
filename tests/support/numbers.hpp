// Elements as doubles, and the reference result. None of it uses the library's arithmetic.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <gradsync/process_group.hpp>

namespace gradsync::test {

using Values = std::vector<double>;

inline constexpr std::array kFloats{DType::f64, DType::f32, DType::f16, DType::bf16};

/// Rounds to nearest even.
std::vector<std::byte> encode(const Values& values, DType dtype);
Values decode(std::span<const std::byte> bytes, DType dtype);
Values rounded(const Values& values, DType dtype);

/// Values of `dtype`, of both signs and very different sizes, so that the order of a sum shows in its result.
Values random_values(std::uint64_t seed, std::size_t count, DType dtype);

/// The sum of `terms` in order in f32 (f64 for f64), divided for a mean, scaled, and rounded once.
Values reference(const std::vector<Values>& terms, DType dtype, const ReduceOptions& options);

/// Each rank's terms times its weight in f64, rounded to f32 (not for f64), summed in order, and divided by the sum of
/// the weights in f64.
Values weighted_reference(std::vector<Values> terms, const Values& weights, DType dtype);

/// Equal element by element, where NaN equals NaN.
testing::AssertionResult same(const Values& got, const Values& expected);
/// Equal to the reference if `exact`, and otherwise as near as rounding at every term allows.
testing::AssertionResult is_reduction(const Values& got, const std::vector<Values>& terms, DType dtype,
                                      const ReduceOptions& options, bool exact);

}  // namespace gradsync::test
