#include "tests/sim/fold.hpp"

#include <cuda_fp16.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "tests/sim/operation.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim {
namespace {

/// Replaces CUDA's bf16 type, whose host conversions have branches that prevent vectorisation.
class Bfloat16 {
 public:
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t to_nearest_even = (wide + 0x7FFFU + ((wide >> 16) & 1U)) >> 16;
    bits_ = static_cast<std::uint16_t>((wide & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FFFU : to_nearest_even);
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16); }

 private:
  std::uint16_t bits_ = 0;
};

template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclFloat64: return visit(double{});
    case ncclFloat32: return visit(float{});
    case ncclFloat16: return visit(__half{});
    case ncclBfloat16: return visit(Bfloat16{});
    case ncclInt64: return visit(std::int64_t{});
    case ncclUint64: return visit(std::uint64_t{});
    case ncclInt32: return visit(std::int32_t{});
    case ncclUint32: return visit(std::uint32_t{});
    case ncclInt8: return visit(std::int8_t{});
    case ncclUint8: return visit(std::uint8_t{});
    default: misuse("an NCCL type that is not simulated");
  }
}

/// The type in which arithmetic on `T` is done before it is rounded.
template <class T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <class T>
Wide<T> rounded(Wide<T> value) {
  return static_cast<Wide<T>>(static_cast<T>(value));
}

template <class T>
Wide<T> add(Wide<T> left, Wide<T> right) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<std::uint64_t>(left) + static_cast<std::uint64_t>(right));
  } else {
    return rounded<T>(left + right);
  }
}

/// Works on blocks that stay in the cache, one term at a time.
template <class T, class Scale, class Combine>
void fold_blocks(std::span<const std::byte* const> terms, std::size_t count, T* result, Scale scale, Combine combine) {
  std::array<Wide<T>, 1024> totals;
  for (std::size_t first = 0; first < count; first += totals.size()) {
    const std::size_t length = std::min(totals.size(), count - first);
    const T* term = reinterpret_cast<const T*>(terms.front()) + first;
    for (std::size_t i = 0; i < length; ++i) totals[i] = scale(static_cast<Wide<T>>(term[i]));
    for (const std::byte* next : terms.subspan(1)) {
      term = reinterpret_cast<const T*>(next) + first;
      for (std::size_t i = 0; i < length; ++i) totals[i] = combine(totals[i], scale(static_cast<Wide<T>>(term[i])));
    }
    for (std::size_t i = 0; i < length; ++i) result[first + i] = static_cast<T>(totals[i]);
  }
}

template <class T>
void fold_as(std::span<const std::byte* const> terms, std::size_t count, ncclRedOp_t op, T* result) {
  using Value = Wide<T>;
  const auto as_it_is = [](Value value) { return value; };
  const auto sum = [](Value left, Value right) { return add<T>(left, right); };
  if (op == ncclSum) return fold_blocks(terms, count, result, as_it_is, sum);
  if (op == ncclMin || op == ncclMax) {
    const auto pick = [op](Value left, Value right) {
      return op == ncclMin ? std::min(left, right) : std::max(left, right);
    };
    return fold_blocks(terms, count, result, as_it_is, pick);
  }
  if constexpr (!std::is_integral_v<T>) {
    const Value factor = rounded<T>(static_cast<Value>(1.0 / static_cast<double>(terms.size())));
    const auto scale = [factor](Value value) { return rounded<T>(value * factor); };
    if (op == ncclAvg) return fold_blocks(terms, count, result, scale, sum);
  }
  misuse("an NCCL reduction that is not simulated");
}

}  // namespace

std::size_t width_of(ncclDataType_t type) {
  return with_type(type, [](auto element) { return sizeof(element); });
}

void fold(std::span<const std::byte* const> terms, std::size_t size_bytes, ncclDataType_t type, ncclRedOp_t op,
          std::byte* result) {
  with_type(type, [&]<class T>(T) { fold_as(terms, size_bytes / sizeof(T), op, reinterpret_cast<T*>(result)); });
}

}  // namespace gradsync::sim
