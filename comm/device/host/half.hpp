// Exact scalar conversions of the 16-bit types. Narrowing rounds to nearest even, and keeps Inf and NaN.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace gradsync::detail::host {

enum class F16 : std::uint16_t {};
enum class BF16 : std::uint16_t {};

inline float widen(BF16 value) { return std::bit_cast<float>(static_cast<std::uint32_t>(value) << 16); }

inline float widen(F16 value) {
  const auto bits = static_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFU;
  // With its fields moved into place, a finite value is off only by the difference of the two exponent biases.
  const float result = magnitude >= 0x7C00U ? std::bit_cast<float>(0x7F800000U | (magnitude << 13))
                                            : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  return (bits & 0x8000U) != 0 ? -result : result;
}

inline F16 to_f16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000U;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return static_cast<F16>(sign | 0x7E00U);
  if (magnitude >= 65520.0F) return static_cast<F16>(sign | 0x7C00U);
  if (magnitude < 0x1p-14F) {
    // A float in [0.5, 1) has the spacing of f16's subnormals, so the addition does the rounding.
    return static_cast<F16>(sign | (std::bit_cast<std::uint32_t>(magnitude + 0.5F) & 0x7FFU));
  }
  const std::uint32_t rebiased = std::bit_cast<std::uint32_t>(magnitude) - (112U << 23);
  return static_cast<F16>(sign | ((rebiased + 0xFFFU + ((rebiased >> 13) & 1U)) >> 13));
}

}  // namespace gradsync::detail::host
