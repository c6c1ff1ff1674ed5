// Converts between element types and doubles, and computes reference results without using the library's arithmetic.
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

/// Returns values of both signs and very different magnitudes, so that the order of a sum affects its result.
Values random_values(std::uint64_t seed, std::size_t count, DType dtype);

/// Sums `terms` in rank order in f32 (or in f64 for f64), divides for a mean, scales, and rounds once to `dtype`.
Values reference(const std::vector<Values>& terms, DType dtype, const ReduceOptions& options);

/// Multiplies each rank's terms by its weight in f64, rounds them to f32 unless `dtype` is f64, sums them in rank
/// order, and divides by the sum of the weights in f64.
Values weighted_reference(std::vector<Values> terms, const Values& weights, DType dtype);

/// Checks that the values are equal element by element, treating NaN as equal to NaN.
testing::AssertionResult same(const Values& got, const Values& expected);
/// Checks that `got` equals the reference: exactly if `exact`, and otherwise within one rounding error for each term.
testing::AssertionResult is_reduction(const Values& got, const std::vector<Values>& terms, DType dtype,
                                      const ReduceOptions& options, bool exact);

}  // namespace gradsync::test
