#include "tests/support/numbers.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>

namespace gradsync::test {
namespace {

struct Format {
  int fraction_bits;
  int bias;

  [[nodiscard]] int infinity() const { return ((2 * bias) + 1) << fraction_bits; }
};

Format half_format(DType dtype) { return dtype == DType::f16 ? Format{10, 15} : Format{7, 127}; }

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::f64: return {52, 1023};
    case DType::f32: return {23, 127};
    default: return half_format(dtype);
  }
}

std::uint16_t to_half(double value, Format format) {
  int bits = format.infinity() + (std::isnan(value) ? 1 << (format.fraction_bits - 1) : 0);
  if (std::isfinite(value)) {
    const int exponent = std::max(value == 0 ? -format.bias : std::ilogb(value), 1 - format.bias);
    const auto units = static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), format.fraction_bits - exponent)));
    bits = std::min(bits, ((exponent + format.bias - 1) << format.fraction_bits) + units);
  }
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

double from_half(std::uint16_t half, Format format) {
  const int bits = half & 0x7FFF;
  const int exponent = std::max(bits >> format.fraction_bits, 1);
  double magnitude =
      std::ldexp(bits - ((exponent - 1) << format.fraction_bits), exponent - format.bias - format.fraction_bits);
  if (bits >= format.infinity()) magnitude = bits == format.infinity() ? HUGE_VAL : std::nan("");
  return half == bits ? magnitude : -magnitude;
}

template <class Visit>
void with_storage_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::f64: return visit(double{});
    case DType::f32: return visit(float{});
    case DType::i64: return visit(std::int64_t{});
    case DType::i32: return visit(std::int32_t{});
    case DType::u8: return visit(std::uint8_t{});
    case DType::i8: return visit(std::int8_t{});
    default: return visit(std::uint16_t{});
  }
}

template <class Wide>
double reduce_element(const std::vector<Values>& terms, std::size_t i, const ReduceOptions& options) {
  auto total = static_cast<Wide>(terms[0][i]);
  for (const Values& term : std::span(terms).subspan(1)) {
    const auto next = static_cast<Wide>(term[i]);
    if (options.op == ReduceOp::min || options.op == ReduceOp::max) {
      total = options.op == ReduceOp::min ? std::min(total, next) : std::max(total, next);
    } else {
      total += next;
    }
  }
  if (options.op == ReduceOp::mean) total /= static_cast<Wide>(terms.size());
  return total * static_cast<Wide>(options.scale);
}

template <class Tolerance>
testing::AssertionResult compare(const Values& got, const Values& expected, Tolerance tolerance) {
  if (got.size() != expected.size()) {
    return testing::AssertionFailure() << got.size() << " elements, not " << expected.size();
  }
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == expected[i] || (std::isnan(got[i]) && std::isnan(expected[i]))) continue;
    if (std::isfinite(expected[i]) && std::fabs(got[i] - expected[i]) <= tolerance(i)) continue;
    return testing::AssertionFailure() << "element " << i << " of " << got.size() << " is " << got[i] << ", not "
                                       << expected[i];
  }
  return testing::AssertionSuccess();
}

}  // namespace

std::vector<std::byte> encode(const Values& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  with_storage_type(dtype, [&]<class T>(T element) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      element = sizeof(T) == 2 ? static_cast<T>(to_half(values[i], half_format(dtype))) : static_cast<T>(values[i]);
      std::memcpy(&bytes[i * sizeof(T)], &element, sizeof(T));
    }
  });
  return bytes;
}

Values decode(std::span<const std::byte> bytes, DType dtype) {
  Values values(bytes.size() / size_of(dtype));
  with_storage_type(dtype, [&]<class T>(T element) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&element, &bytes[i * sizeof(T)], sizeof(T));
      values[i] = sizeof(T) == 2 ? from_half(static_cast<std::uint16_t>(element), half_format(dtype))
                                 : static_cast<double>(element);
    }
  });
  return values;
}

Values rounded(const Values& values, DType dtype) { return decode(encode(values, dtype), dtype); }

Values random_values(std::uint64_t seed, std::size_t count, DType dtype) {
  std::mt19937_64 random(seed);
  const bool whole = std::ranges::find(kFloats, dtype) == kFloats.end();
  Values values(count);
  for (double& value : values) {
    const double fraction = std::uniform_real_distribution(-1.0, 1.0)(random);
    value = whole ? static_cast<double>(random() % 30) : std::ldexp(fraction, static_cast<int>(random() % 16) - 6);
  }
  return rounded(values, dtype);
}

Values reference(const std::vector<Values>& terms, DType dtype, const ReduceOptions& options) {
  Values result(terms[0].size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    result[i] =
        dtype == DType::f64 ? reduce_element<double>(terms, i, options) : reduce_element<float>(terms, i, options);
  }
  return rounded(result, dtype);
}

Values weighted_reference(std::vector<Values> terms, const Values& weights, DType dtype) {
  const DType wide = dtype == DType::f64 ? dtype : DType::f32;
  for (std::size_t rank = 0; rank < terms.size(); ++rank) {
    for (double& term : terms[rank]) term *= weights[rank];
    terms[rank] = rounded(terms[rank], wide);
  }
  Values result = reference(terms, wide, {});
  for (double& sum : result) sum /= std::accumulate(weights.begin(), weights.end(), 0.0);
  return rounded(rounded(result, wide), dtype);
}

testing::AssertionResult same(const Values& got, const Values& expected) {
  return compare(got, expected, [](std::size_t) { return 0.0; });
}

testing::AssertionResult is_reduction(const Values& got, const std::vector<Values>& terms, DType dtype,
                                      const ReduceOptions& options, bool exact) {
  const Format format = format_of(dtype);
  const auto ranks = static_cast<double>(terms.size());
  const double weight = std::fabs(options.scale) / (options.op == ReduceOp::mean ? ranks : 1);
  return compare(got, reference(terms, dtype, options), [&](std::size_t i) {
    double magnitude = 0;
    for (const Values& term : terms) magnitude += std::fabs(term[i]) * weight;
    return exact ? 0 : ranks * std::ldexp(magnitude + std::ldexp(1, 1 - format.bias), -format.fraction_bits);
  });
}

}  // namespace gradsync::test
