#include "tools/cli/common/serial_reference.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>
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
/// So many elements share a scale on the 8-bit wire.
constexpr std::size_t kWireBlock = 256;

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

template <class Number>
double largest_magnitude(std::span<Number> values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::isnan(value) ? HUGE_VAL : std::abs(value));
  return largest;
}

/// The expected result for one block, and the terms of its error bound.
template <class Format>
struct Reference {
  std::array<typename Format::Stored, kBlock> bits;
  std::array<double, kBlock> mean_magnitude;
  /// The mean without the reference's f32 sum, which can overflow where the mean does not.
  std::array<double, kBlock> wide_mean;
  /// For each block of the 8-bit wire, the mean of the ranks' largest magnitudes. It is Inf if a term is not finite.
  std::array<double, kBlock / kWireBlock> mean_largest;
  double ranks = 0;
  std::span<const double> weights;
  std::optional<DType> wire;

  void compute(std::span<const std::span<const Addend>> by_rank, std::size_t begin, std::size_t count, bool exact) {
    using Wide = typename Format::Wide;
    ranks = static_cast<double>(by_rank.size());
    const double divisor = weights.empty() ? ranks : std::accumulate(weights.begin(), weights.end(), 0.0);
    Block<Format> total;
    Block<Format> own;
    std::fill_n(total.begin(), count, -Wide());
    if (!exact) mean_magnitude = wide_mean = {};
    mean_largest = {};
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      const double weight = weights.empty() ? 1 : weights[rank];
      std::fill_n(own.begin(), count, 0);
      for (const Addend& addend : by_rank[rank].first(weight > 0 ? by_rank[rank].size() : 0))
        add<Format>(addend, begin, count, own);
      for (std::size_t i = 0; i < count && !exact; ++i) {
        wide_mean[i] += own[i] * (weight / divisor);
        mean_magnitude[i] += std::abs(own[i]) * (weight / divisor);
      }
      for (std::size_t at = 0; at < count && wire && weight > 0; at += kWireBlock) {
        mean_largest[at / kWireBlock] +=
            largest_magnitude(std::span(own).subspan(at, std::min(kWireBlock, count - at))) * (weight / divisor);
      }
      for (std::size_t i = 0; i < count; ++i) total[i] += weight == 1 ? own[i] : static_cast<Wide>(own[i] * weight);
    }
    for (std::size_t i = 0; i < count; ++i) {
      bits[i] = Format::encode(weights.empty() ? total[i] / static_cast<Wide>(divisor)
                                               : static_cast<Wide>(total[i] / divisor));
    }
  }

  [[nodiscard]] double tolerance_at(std::size_t i) const {
    const auto rounding = [&]<class Narrowest>(Narrowest) {
      return ranks * ((Narrowest::kEpsilon * mean_magnitude[i]) + Narrowest::kSmallest);
    };
    if (wire != DType::i8) return wire ? with_format(*wire, rounding) : rounding(Format());
    const double largest = mean_largest[i / kWireBlock] + 0x1p-100;
    return (largest / 63) + (ranks * ((Format::kEpsilon * largest) + Format::kSmallest));
  }

  [[nodiscard]] bool accepts(std::size_t i, double got, bool exact) const {
    const double expected = Format::decode(bits[i]);
    // On the 8-bit wire one Inf or NaN takes its whole block with it. On a 16-bit one a term may overflow.
    const double largest = mean_largest[i / kWireBlock];
    if (wire == DType::i8 && std::isinf(largest)) return !std::isfinite(got);
    if (wire == DType::f16 && !std::isfinite(got) && mean_magnitude[i] * ranks > 65504) return true;
    if (std::isnan(got)) return std::isnan(expected);
    if (exact) return got == expected && std::signbit(got) == std::signbit(expected);
    const double tolerance = tolerance_at(i);
    const auto near = [&](double target) { return std::isfinite(target) && std::abs(got - target) <= tolerance; };
    // A weighted reference has two more roundings of its own, so the mean in double precision is accepted too.
    return got == expected || near(expected) || ((!std::isfinite(expected) || !weights.empty()) && near(wide_mean[i]));
  }
};

template <class Format>
Mismatches compare_as(const HostChunk& result, std::span<const std::span<const Addend>> by_rank, bool exact,
                      std::span<const double> weights, std::optional<DType> wire) {
  const auto* data = reinterpret_cast<const typename Format::Stored*>(result.data);
  Mismatches mismatches;
  Reference<Format> reference;
  reference.weights = weights;
  reference.wire = wire;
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

/// Returns a rank's rows by their numbers, with duplicates summed in order in the wide type.
template <class Format>
auto coalesce(const Parameter& parameter, std::span<const Addend> addends) {
  const std::size_t width = element_count(parameter) / static_cast<std::size_t>(parameter.shape[0]);
  std::map<std::int64_t, std::vector<double>> sums;
  std::vector<typename Format::Stored> values(width);
  for (const Addend& addend : addends) {
    for (std::size_t begin = 0; const std::int64_t row : rows_of(addend, parameter.shape[0])) {
      accumulate_as<Format>({reinterpret_cast<std::byte*>(values.data()), std::exchange(begin, begin + width), width},
                            {&addend, 1}, true);
      std::vector<double>& sum = sums.try_emplace(row, width).first->second;
      for (std::size_t i = 0; i < width; ++i)
        sum[i] = static_cast<typename Format::Wide>(sum[i]) + Format::decode(values[i]);
    }
  }
  return sums;
}

template <class Format>
Mismatches compare_rows_as(const Parameter& parameter, std::span<const std::int64_t> indices, std::byte* values,
                           std::span<const std::span<const Addend>> by_rank, std::span<const double> weights) {
  const std::size_t width = element_count(parameter) / static_cast<std::size_t>(parameter.shape[0]);
  std::vector<std::map<std::int64_t, std::vector<double>>> coalesced(by_rank.size());
  std::map<std::int64_t, std::vector<std::size_t>> givers;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    if (weights.empty() || weights[rank] > 0) coalesced[rank] = coalesce<Format>(parameter, by_rank[rank]);
    for (const auto& [row, sum] : coalesced[rank]) givers[row].push_back(rank);
  }
  const auto [extra, missing] =
      std::ranges::mismatch(indices, givers, {}, {}, [](const auto& entry) { return entry.first; });
  if (missing != givers.end()) return {width, static_cast<std::size_t>(missing->first) * width, std::nan(""), 0};
  if (extra != indices.end()) return {width, static_cast<std::size_t>(*extra) * width, 0, std::nan("")};

  Mismatches all;
  std::vector<Addend> terms(by_rank.size());
  for (const auto& [row, ranks] : givers) {
    std::vector<std::span<const Addend>> of_row(by_rank.size());
    for (const std::size_t rank : ranks) of_row[rank] = {&(terms[rank] = {coalesced[rank][row]}), 1};
    Mismatches found = compare_as<Format>({values, 0, width}, of_row, true, weights, {});
    values += width * sizeof(typename Format::Stored);
    found.index += static_cast<std::size_t>(row) * width;
    all = all.wrong == 0 ? found : Mismatches{all.wrong + found.wrong, all.index, all.got, all.expected};
  }
  return all;
}

}  // namespace

std::vector<std::int64_t> rows_of(const Addend& addend, std::int64_t table_rows) {
  std::vector<std::int64_t> rows = addend.firing->rows;
  while (rows.size() < addend.firing->row_count) {
    rows.push_back(static_cast<std::int64_t>(mix(~addend.seed, rows.size()) % static_cast<std::uint64_t>(table_rows)));
  }
  return rows;
}

void collect_addends(const TracePass& pass, std::uint64_t step, int rank, Addends& addends) {
  const std::uint64_t seed = mix(mix(0, step), static_cast<std::uint64_t>(rank));
  for (std::size_t index = 0; index < pass.ready.size(); ++index) {
    const TraceFiring& firing = pass.ready[index];
    addends[firing.parameter].push_back({firing.values, mix(mix(seed, firing.parameter), index), &firing});
  }
}

void accumulate(const HostChunk& chunk, std::span<const Addend> addends, bool from_zero) {
  with_format(chunk.dtype, [&]<class Format>(Format) { accumulate_as<Format>(chunk, addends, from_zero); });
}

Mismatches compare(const HostChunk& result, std::span<const std::span<const Addend>> by_rank, bool exact,
                   std::span<const double> weights, std::optional<DType> wire) {
  return with_format(result.dtype, [&]<class Format>(Format) {
    return compare_as<Format>(result, by_rank, exact && !wire, weights, wire);
  });
}

Mismatches compare_rows(const Parameter& parameter, std::span<const std::int64_t> indices, std::byte* values,
                        std::span<const std::span<const Addend>> by_rank, std::span<const double> weights) {
  return with_format(parameter.dtype, [&]<class Format>(Format) {
    return compare_rows_as<Format>(parameter, indices, values, by_rank, weights);
  });
}

}  // namespace gradsync::cli
