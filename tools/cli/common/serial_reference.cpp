#include "tools/cli/common/serial_reference.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace gradsync::cli {
namespace {

// A format says how a type is stored, and in which wider type it is added.

template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
  static constexpr double kSmallest = std::numeric_limits<T>::denorm_min();
  static Wide decode(Stored value) { return value; }
  static Stored encode(auto value) { return static_cast<T>(value); }
};

struct Half {
  __extension__ using Stored = _Float16;
  using Wide = float;
  static constexpr double kEpsilon = 0x1p-10;
  static constexpr double kSmallest = 0x1p-24;
  static Wide decode(Stored value) { return static_cast<float>(value); }
  static Stored encode(auto value) { return static_cast<Stored>(value); }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static constexpr double kEpsilon = 0x1p-7;
  static constexpr double kSmallest = 0x1p-133;
  static Wide decode(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }
  static Stored encode(auto value) {
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(value));
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    return static_cast<Stored>((is_nan ? 0x7FC00000U : bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
  }
};

template <class Call>
auto with_format(DType dtype, Call call) {
  if (dtype == DType::f64) return call(Plain<double>());
  if (dtype == DType::f32) return call(Plain<float>());
  return dtype == DType::f16 ? call(Half()) : call(BFloat16());
}

/// Elements are processed in blocks of this many, so that the working set stays in the L1 cache.
constexpr std::size_t kBlock = 1024;

template <class Format>
using Block = std::array<typename Format::Wide, kBlock>;

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash + value + 1) * 0x9E3779B97F4A7C15U;
  hash = (hash ^ (hash >> 31)) * 0xD6E8FEB86659FD93U;
  return hash ^ (hash >> 32);
}

/// Adds an addend's elements [begin, begin + count) to `sums`, rounding as the gradient's type would.
template <class Format>
void add(const Addend& addend, std::size_t begin, std::size_t count, Block<Format>& sums) {
  const auto add_one = [&](std::size_t i, auto value) {
    sums[i] = Format::decode(Format::encode(sums[i] + Format::decode(Format::encode(value))));
  };
  if (!addend.values.empty()) {
    for (std::size_t i = 0, at = begin % addend.values.size(); i < count; ++i) {
      add_one(i, addend.values[at]);
      at = at + 1 == addend.values.size() ? 0 : at + 1;
    }
    return;
  }
  // The hash has 32 bits so that the loop vectorises. The values lie between -1 and 1, and use the whole mantissa.
  constexpr std::uint32_t kStride = 0x9E3779B1U;
  auto counter = static_cast<std::uint32_t>(mix(addend.seed, begin >> 32) + (begin * kStride));
  for (std::size_t i = 0; i < count; ++i, counter += kStride) {
    const std::uint32_t hash = (counter ^ (counter >> 15)) * 0x2C1B3C6DU;
    using Wide = typename Format::Wide;
    add_one(i, static_cast<Wide>(static_cast<std::int32_t>(hash)) * static_cast<Wide>(4.6e-10));
  }
}

template <class Format>
void accumulate_as(const HostChunk& chunk, std::span<const Addend> addends, bool from_zero) {
  auto* data = reinterpret_cast<typename Format::Stored*>(chunk.data);
  Block<Format> sums;
  for (std::size_t at = 0; at < chunk.count; at += kBlock) {
    const std::size_t count = std::min(kBlock, chunk.count - at);
    for (std::size_t i = 0; i < count; ++i) sums[i] = from_zero ? 0 : Format::decode(data[at + i]);
    for (const Addend& addend : addends) add<Format>(addend, chunk.begin + at, count, sums);
    for (std::size_t i = 0; i < count; ++i) data[at + i] = Format::encode(sums[i]);
  }
}

/// The expected result for one block, and the terms of its error bound.
template <class Format>
struct Reference {
  std::array<typename Format::Stored, kBlock> bits;
  std::array<double, kBlock> mean_magnitude;
  /// The mean without the reference's f32 sum, which can overflow where the mean does not.
  std::array<double, kBlock> wide_mean;
  double ranks = 0;
  std::span<const double> weights;

  void compute(std::span<const std::span<const Addend>> by_rank, std::size_t begin, std::size_t count, bool exact) {
    using Wide = typename Format::Wide;
    ranks = static_cast<double>(by_rank.size());
    const double divisor = weights.empty() ? ranks : std::accumulate(weights.begin(), weights.end(), 0.0);
    Block<Format> total;
    Block<Format> own;
    std::fill_n(total.begin(), count, -Wide());
    if (!exact) mean_magnitude = wide_mean = {};
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      const double weight = weights.empty() ? 1 : weights[rank];
      std::fill_n(own.begin(), count, 0);
      for (const Addend& addend : by_rank[rank].first(weight > 0 ? by_rank[rank].size() : 0))
        add<Format>(addend, begin, count, own);
      for (std::size_t i = 0; i < count && !exact; ++i) {
        wide_mean[i] += own[i] * (weight / divisor);
        mean_magnitude[i] += std::abs(own[i]) * (weight / divisor);
      }
      for (std::size_t i = 0; i < count; ++i) total[i] += weight == 1 ? own[i] : static_cast<Wide>(own[i] * weight);
    }
    for (std::size_t i = 0; i < count; ++i) {
      bits[i] = Format::encode(weights.empty() ? total[i] / static_cast<Wide>(divisor)
                                               : static_cast<Wide>(total[i] / divisor));
    }
  }

  [[nodiscard]] bool accepts(std::size_t i, double got, bool exact) const {
    const double expected = Format::decode(bits[i]);
    if (std::isnan(got)) return std::isnan(expected);
    if (exact) return got == expected && std::signbit(got) == std::signbit(expected);
    const double tolerance = ranks * ((Format::kEpsilon * mean_magnitude[i]) + Format::kSmallest);
    const auto near = [&](double target) { return std::isfinite(target) && std::abs(got - target) <= tolerance; };
    // A weighted reference has two more roundings of its own, so the mean in double precision is accepted too.
    return got == expected || near(expected) || ((!std::isfinite(expected) || !weights.empty()) && near(wide_mean[i]));
  }
};

template <class Format>
Mismatches compare_as(const HostChunk& result, std::span<const std::span<const Addend>> by_rank, bool exact,
                      std::span<const double> weights) {
  const auto* data = reinterpret_cast<const typename Format::Stored*>(result.data);
  Mismatches mismatches;
  Reference<Format> reference;
  reference.weights = weights;
  for (std::size_t at = 0; at < result.count; at += kBlock) {
    const std::size_t count = std::min(kBlock, result.count - at);
    reference.compute(by_rank, result.begin + at, count, exact);
    if (std::memcmp(data + at, reference.bits.data(), count * sizeof(*data)) == 0) continue;
    for (std::size_t i = 0; i < count; ++i) {
      const double got = Format::decode(data[at + i]);
      if (reference.accepts(i, got, exact) || mismatches.wrong++ > 0) continue;
      mismatches = {1, result.begin + at + i, got, Format::decode(reference.bits[i])};
    }
  }
  return mismatches;
}

}  // namespace

void collect_addends(const TracePass& pass, std::uint64_t step, int rank, Addends& addends) {
  const std::uint64_t seed = mix(mix(0, step), static_cast<std::uint64_t>(rank));
  for (std::size_t index = 0; index < pass.ready.size(); ++index) {
    const TraceFiring& firing = pass.ready[index];
    addends[firing.parameter].push_back({firing.values, mix(mix(seed, firing.parameter), index)});
  }
}

void accumulate(const HostChunk& chunk, std::span<const Addend> addends, bool from_zero) {
  with_format(chunk.dtype, [&]<class Format>(Format) { accumulate_as<Format>(chunk, addends, from_zero); });
}

Mismatches compare(const HostChunk& result, std::span<const std::span<const Addend>> by_rank, bool exact,
                   std::span<const double> weights) {
  return with_format(result.dtype,
                     [&]<class Format>(Format) { return compare_as<Format>(result, by_rank, exact, weights); });
}

}  // namespace gradsync::cli
