// Highway compiles the part in HWY_NAMESPACE once for each instruction set, and picks one at run time.
#include "comm/device/host/reduce.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "comm/device/host/half.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/device/host/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradsync::detail::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's f16 conversions are exact only where the processor has instructions for them. Elsewhere they lose Inf and
// NaN, which would hide an overflow from loss scaling.
constexpr bool kHardwareF16 = HWY_ARCH_X86 != 0 && HWY_TARGET <= HWY_AVX2;
// Highway's emulated vectors saturate when they narrow a large f64, where the result should be Inf.
constexpr bool kHardwareVectors = HWY_TARGET != HWY_EMU128;

constexpr std::size_t kLineBytes = 64;
// Prefetch in software, because the hardware prefetcher stops at each page boundary. The target is the L2 cache, which
// can have more misses outstanding than L1.
constexpr std::size_t kPrefetchBytes = 4096;
constexpr int kSecondLevel = 2;

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

/// Which bf16 to load from each 32-bit lane. Taking only the low or the high one needs one instruction and no shuffle.
enum class Take : std::uint8_t { all, low, high };
constexpr std::uint32_t kHighHalf = 0xFFFF0000;

template <Take Which = Take::all, class D, class T>
HWY_INLINE hn::Vec<D> load(D d, const T* from) {
  if constexpr (Which != Take::all) {
    const hn::RebindToUnsigned<D> d32;
    const hn::Repartition<std::uint16_t, D> d16;
    const auto pairs = hn::BitCast(d32, hn::LoadU(d16, reinterpret_cast<const std::uint16_t*>(from)));
    return hn::BitCast(d, Which == Take::low ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(d32, kHighHalf)));
  } else if constexpr (std::is_same_v<T, BF16>) {
    const hn::Rebind<std::uint16_t, D> d16;
    const hn::RebindToUnsigned<D> d32;
    const auto bits = hn::PromoteTo(d32, hn::LoadU(d16, reinterpret_cast<const std::uint16_t*>(from)));
    return hn::BitCast(d, hn::ShiftLeft<16>(bits));
  } else if constexpr (std::is_same_v<T, F16> && kHardwareF16) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(from)));
  } else if constexpr (std::is_same_v<T, F16>) {
    static_assert(hn::MaxLanes(D()) == 1);
    return hn::Set(d, widen(*from));
  } else {
    return hn::LoadU(d, from);
  }
}

/// Rounds each f32 lane to the nearest bf16, left in its high half, because Highway's own conversion truncates. It may
/// corrupt a NaN whose low half is not zero.
template <class D32, class V>
HWY_INLINE hn::Vec<D32> round_to_high_half(D32 d32, V value) {
  const auto bits = hn::BitCast(d32, value);
  return hn::Add(bits, hn::Add(hn::Set(d32, 0x7FFF), hn::And(hn::ShiftRight<16>(bits), hn::Set(d32, 1))));
}

/// Rounds and interleaves two vectors as bf16. Use it only for sums of bf16, whose NaNs have zero low halves.
template <class D, class Destinations>
HWY_INLINE void store_pairs(D /*d*/, hn::Vec<D> low, hn::Vec<D> high, const Destinations& destinations,
                            std::size_t at) {
  const hn::RebindToUnsigned<D> d32;
  const hn::Repartition<std::uint16_t, D> d16;
  const auto pairs = hn::OrAnd(hn::ShiftRight<16>(round_to_high_half(d32, low)), round_to_high_half(d32, high),
                               hn::Set(d32, kHighHalf));
  for (void* to : destinations) hn::StoreU(hn::BitCast(d16, pairs), d16, static_cast<std::uint16_t*>(to) + at);
}

template <class T, class D, class Destinations>
HWY_INLINE void store(D d, hn::Vec<D> value, const Destinations& destinations, std::size_t at) {
  if constexpr (std::is_same_v<T, BF16>) {
    const hn::RebindToUnsigned<D> d32;
    const hn::Rebind<std::uint16_t, D> d16;
    const auto quiet = hn::Or(hn::BitCast(d32, value), hn::Set(d32, 0x400000));
    const auto rounded = hn::IfThenElse(hn::RebindMask(d32, hn::IsNaN(value)), quiet, round_to_high_half(d32, value));
    const auto narrow = hn::DemoteTo(d16, hn::BitCast(hn::RebindToSigned<D>(), hn::ShiftRight<16>(rounded)));
    for (void* to : destinations) hn::StoreU(narrow, d16, static_cast<std::uint16_t*>(to) + at);
  } else if constexpr (std::is_same_v<T, F16> && kHardwareF16) {
    const hn::Rebind<hwy::float16_t, D> d16;
    const auto narrow = hn::DemoteTo(d16, value);
    for (void* to : destinations) hn::StoreU(narrow, d16, static_cast<hwy::float16_t*>(to) + at);
  } else if constexpr (std::is_same_v<T, F16>) {
    const F16 narrow = to_f16(hn::GetLane(value));
    for (void* to : destinations) static_cast<F16*>(to)[at] = narrow;
  } else {
    for (void* to : destinations) hn::StoreU(value, d, static_cast<T*>(to) + at);
  }
}

template <class Number>
struct Scaling {
  bool divides;
  Number factor;
  Number scale;
};

template <class Number>
Scaling<Number> scaling_of(const Reduction& reduction) {
  // Dividing by a power of two is exactly a multiplication, which is several times faster.
  int exponent = 0;
  const bool divides = std::frexp(reduction.divisor, &exponent) != 0.5;
  return {divides, static_cast<Number>(divides ? reduction.divisor : 1 / reduction.divisor),
          static_cast<Number>(reduction.scale)};
}

template <class From, Take Which, class D, class Sources>
HWY_INLINE hn::Vec<D> result_at(std::size_t at, D d, const Sources& sources, Scaling<Wide<From>> scaling) {
  auto total = load<Which>(d, static_cast<const From*>(sources[0]) + at);
  for (std::size_t s = 1; s < sources.size(); ++s) {
    total = hn::Add(total, load<Which>(d, static_cast<const From*>(sources[s]) + at));
  }
  const auto factor = hn::Set(d, scaling.factor);
  total = scaling.divides ? hn::Div(total, factor) : hn::Mul(total, factor);
  return scaling.scale == 1 ? total : hn::Mul(total, hn::Set(d, scaling.scale));
}

/// Sums whole cache lines (or single elements, for a `D` of one lane) from `at` on, and returns where it stopped.
template <class From, class To, class D, class Pointers>
HWY_INLINE std::size_t sum_from(std::size_t at, D d, const Reduction& reduction, const Pointers& pointers) {
  constexpr bool kInPairs = std::is_same_v<From, BF16> && std::is_same_v<To, BF16> && hn::MaxLanes(D()) > 1;
  const auto scaling = scaling_of<Wide<From>>(reduction);
  const auto [sources, destinations] = pointers;
  const std::size_t count = reduction.count;
  const std::size_t lanes = hn::Lanes(d) * (kInPairs ? 2 : 1);
  const std::size_t step = lanes == 1 ? 1 : std::max(lanes, kLineBytes / sizeof(From));

  for (; at + step <= count; at += step) {
    if (lanes > 1) {
      const std::size_t ahead = std::min(at + (kPrefetchBytes / sizeof(From)), count);
      for (const void* from : sources) __builtin_prefetch(static_cast<const From*>(from) + ahead, 0, kSecondLevel);
      for (void* to : destinations) __builtin_prefetch(static_cast<To*>(to) + ahead, 1, kSecondLevel);
    }
    for (std::size_t i = at; i < at + step; i += lanes) {
      if constexpr (kInPairs) {
        store_pairs(d, result_at<From, Take::low>(i, d, sources, scaling),
                    result_at<From, Take::high>(i, d, sources, scaling), destinations, i);
      } else {
        store<To>(d, result_at<From, Take::all>(i, d, sources, scaling), destinations, i);
      }
    }
  }
  return at;
}

template <bool Divides, class V>
HWY_INLINE V multiply_or_divide(V a, V b) {
  return Divides ? a / b : a * b;
}

/// Multiplies or divides `value` by `operand` in f64. `D` has no more lanes than a vector has doubles.
template <bool Divides, class D>
HWY_INLINE hn::Vec<D> in_f64(D d, hn::Vec<D> value, double operand) {
  const hn::Rebind<double, D> wide;
  if constexpr (std::is_same_v<hn::TFromD<D>, double>) {
    return multiply_or_divide<Divides>(value, hn::Set(d, operand));
  } else if constexpr (hn::MaxLanes(D()) == 1) {
    // Highway's own scalar conversion saturates where it should overflow.
    return hn::Set(d, static_cast<float>(multiply_or_divide<Divides, double>(hn::GetLane(value), operand)));
  } else {
    return hn::DemoteTo(d, multiply_or_divide<Divides>(hn::PromoteTo(wide, value), hn::Set(wide, operand)));
  }
}

/// Like `sum_from`, but applies the weights and the divisor in f64, because f32 may not represent them exactly.
template <class From, class To, class D>
HWY_INLINE std::size_t weigh_from(std::size_t at, D d, const Reduction& reduction) {
  const auto scale = hn::Set(d, static_cast<Wide<From>>(reduction.scale));
  for (; at + hn::Lanes(d) <= reduction.count; at += hn::Lanes(d)) {
    auto total = hn::Neg(hn::Zero(d));
    for (std::size_t s = 0; s < reduction.sources.size(); ++s) {
      const auto term = load(d, static_cast<const From*>(reduction.sources[s]) + at);
      total = hn::Add(total, reduction.weights.empty() ? term : in_f64<false>(d, term, reduction.weights[s]));
    }
    store<To>(d, hn::Mul(in_f64<true>(d, total, reduction.divisor), scale), reduction.destinations, at);
  }
  return at;
}

template <class From, class To>
void sum(const Reduction& reduction) {
  const std::pair any_number{reduction.sources, reduction.destinations};
  const bool weighs = !reduction.weights.empty() || static_cast<Wide<From>>(reduction.divisor) != reduction.divisor;
  std::size_t at = 0;  // NOLINT(misc-const-correctness): it changes only for some types
  if constexpr (std::is_same_v<From, F16> || std::is_same_v<To, F16> ? kHardwareF16 : kHardwareVectors) {
    const hn::ScalableTag<Wide<From>> d;
    if (weighs) {
      at = weigh_from<From, To>(0, hn::Rebind<Wide<From>, hn::ScalableTag<double>>(), reduction);
    } else if (reduction.sources.size() == 2 && reduction.destinations.size() == 2) {
      // Special-case two ranks: with fixed-size arrays the pointers stay in registers and their loops are unrolled.
      const std::pair two{std::array{reduction.sources[0], reduction.sources[1]},
                          std::array{reduction.destinations[0], reduction.destinations[1]}};
      at = sum_from<From, To>(0, d, reduction, two);
    } else {
      at = sum_from<From, To>(0, d, reduction, any_number);
    }
  }
  const hn::CappedTag<Wide<From>, 1> one;
  weighs ? weigh_from<From, To>(at, one, reduction) : sum_from<From, To>(at, one, reduction, any_number);
}

// Element i goes to sum i mod 16 whatever the width of a vector, so all processors give the same bits.
template <class T>
double squares_of(const T* from, std::size_t count) {
  constexpr std::size_t kSums = 16;
  std::array<double, kSums> sums{};
  std::size_t at = 0;
  for (; at + kSums <= count; at += kSums) {
    __builtin_prefetch(from + std::min(at + (kPrefetchBytes / sizeof(T)), count), 0, kSecondLevel);
    for (std::size_t i = 0; i < kSums; ++i) sums[i] += static_cast<double>(from[at + i]) * from[at + i];
  }
  for (; at < count; ++at) sums[at % kSums] += static_cast<double>(from[at]) * from[at];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

double sum_wide_squares(const Buffer& buffer) {
  return buffer.dtype == DType::f64 ? squares_of(static_cast<const double*>(buffer.data), buffer.count)
                                    : squares_of(static_cast<const float*>(buffer.data), buffer.count);
}

/// Copies whole cache lines, and returns how many bytes that was.
std::size_t copy_lines(std::uint8_t* to, const std::uint8_t* from, std::size_t size_bytes) {
  const hn::CappedTag<std::uint8_t, kLineBytes> d;
  std::size_t at = 0;
  for (; at + kLineBytes <= size_bytes; at += kLineBytes) {
    // The prefetch also keeps the compiler from turning the loop into a call of memcpy.
    __builtin_prefetch(from + std::min(at + kPrefetchBytes, size_bytes), 0, kSecondLevel);
    for (std::size_t part = at; part < at + kLineBytes; part += hn::Lanes(d))
      hn::StoreU(hn::LoadU(d, from + part), d, to + part);
  }
  return at;
}

void sum_floats(const Reduction& reduction) {
  const auto is = [&](DType from, DType to) { return reduction.from == from && reduction.to == to; };
  if (is(DType::f32, DType::f32)) return sum<float, float>(reduction);
  if (is(DType::bf16, DType::bf16)) return sum<BF16, BF16>(reduction);
  if (is(DType::f16, DType::f16)) return sum<F16, F16>(reduction);
  if (is(DType::f64, DType::f64)) return sum<double, double>(reduction);
  if (is(DType::bf16, DType::f32)) return sum<BF16, float>(reduction);
  if (is(DType::f32, DType::bf16)) return sum<float, BF16>(reduction);
  if (is(DType::f16, DType::f32)) return sum<F16, float>(reduction);
  return sum<float, F16>(reduction);
}

}  // namespace gradsync::detail::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradsync::detail::host {
namespace {

HWY_EXPORT(copy_lines);
HWY_EXPORT(sum_floats);
HWY_EXPORT(sum_wide_squares);

template <class T>
auto value_of(T element) {
  if constexpr (std::is_enum_v<T>) {
    return widen(element);
  } else {
    return element;
  }
}

/// Computes min, max and integer sums. These carry control values and not gradients, so they are not vectorised.
template <class T>
void reduce_by_element(const Reduction& reduction) {
  for (std::size_t i = 0; i < reduction.count; ++i) {
    T result = static_cast<const T*>(reduction.sources[0])[i];
    for (const void* source : reduction.sources.subspan(1)) {
      const T next = static_cast<const T*>(source)[i];
      if (reduction.op == ReduceOp::min) {
        if (value_of(next) < value_of(result)) result = next;
      } else if (reduction.op == ReduceOp::max) {
        if (value_of(next) > value_of(result)) result = next;
      } else if constexpr (std::is_integral_v<T>) {
        // Add as unsigned, so that an overflow wraps around as it does in NCCL.
        result = static_cast<T>(static_cast<std::uint64_t>(result) + static_cast<std::uint64_t>(next));
      }
    }
    for (void* destination : reduction.destinations) static_cast<T*>(destination)[i] = result;
  }
}

}  // namespace

void reduce(const Reduction& reduction) {
  if (reduction.from <= DType::bf16 && (reduction.op == ReduceOp::sum || reduction.op == ReduceOp::mean)) {
    HWY_DYNAMIC_DISPATCH(sum_floats)(reduction);
    return;
  }
  switch (reduction.from) {
    case DType::f64: return reduce_by_element<double>(reduction);
    case DType::f32: return reduce_by_element<float>(reduction);
    case DType::f16: return reduce_by_element<F16>(reduction);
    case DType::bf16: return reduce_by_element<BF16>(reduction);
    case DType::i64: return reduce_by_element<std::int64_t>(reduction);
    case DType::i32: return reduce_by_element<std::int32_t>(reduction);
    case DType::u8: return reduce_by_element<std::uint8_t>(reduction);
    case DType::i8: return reduce_by_element<std::int8_t>(reduction);
  }
}

void convert(const Buffer& from, void* to, DType dtype) {
  if (from.dtype != dtype) {
    const void* source = from.data;
    reduce({{&source, 1}, from.dtype, {&to, 1}, dtype, from.count});
  } else if (from.data != to && from.count > 0) {
    // For these sizes memcpy uses `rep movsb`. On AMD's processors that takes several times as long if the two
    // addresses differ by a few bytes within a page, as those of malloc and of a staging area do.
    const std::size_t size_bytes = from.count * size_of(dtype);
    const bool is_medium = size_bytes >= 2048 && size_bytes <= std::size_t{2} << 20;
    auto* target = static_cast<std::uint8_t*>(to);
    const auto* source = static_cast<const std::uint8_t*>(from.data);
    const std::size_t done = is_medium ? HWY_DYNAMIC_DISPATCH(copy_lines)(target, source, size_bytes) : 0;
    std::memcpy(target + done, source + done, size_bytes - done);
  }
}

double sum_squares(const Buffer& buffer) {
  if (size_of(buffer.dtype) > 2) return HWY_DYNAMIC_DISPATCH(sum_wide_squares)(buffer);
  std::array<float, 2048> widened;
  double sum = 0;
  for (std::size_t at = 0; at < buffer.count; at += widened.size()) {
    const std::size_t count = std::min(widened.size(), buffer.count - at);
    convert({static_cast<std::uint16_t*>(buffer.data) + at, count, buffer.dtype}, widened.data(), DType::f32);
    sum += HWY_DYNAMIC_DISPATCH(sum_wide_squares)({widened.data(), count, DType::f32});
  }
  return sum;
}

}  // namespace gradsync::detail::host
#endif
