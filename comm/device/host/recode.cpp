// Highway compiles the part in HWY_NAMESPACE once for each instruction set, and picks one at run time.
#include "comm/device/host/recode.hpp"

#include <array>
#include <cstring>

#include "comm/base/buffer.hpp"
#include "comm/device/host/reduce.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/device/host/recode.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradsync::detail::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A vector has no more lanes than the codes' padding, so the loops below need no tails.
using Floats = hn::CappedTag<float, kernels::kCodeAlignment>;
using Integers = hn::RebindToSigned<Floats>;
using Counters = hn::RebindToUnsigned<Floats>;
using Codes = hn::Rebind<std::int8_t, Floats>;

/// One block on its way through the L1 cache. Elements beyond `count` are zeros.
class Block {
 public:
  Block(const kernels::CodedSpan& span, DType dtype, std::size_t index)
      : span_(span),
        dtype_(dtype),
        index_(index),
        count_(std::min(kernels::kBlockElements, span.count - (index * kernels::kBlockElements))),
        padded_count_(kernels::padded(count_)),
        direct_(dtype == DType::f32 && count_ == padded_count_) {}

  HWY_INLINE void add_plain(float share, bool first) {
    const Buffer plain = elements_in(const_cast<void*>(span_.from));
    const auto* values = static_cast<const float*>(plain.data);
    prefetch(plain);
    if (!direct_ || values == nullptr) {
      scratch_.fill(0);
      if (values != nullptr) convert(plain, scratch_.data(), DType::f32);
      values = scratch_.data();
    }
    add(share, first, [&](std::size_t at) HWY_ATTR { return hn::LoadU(Floats(), values + at); });
  }

  HWY_INLINE void add_coded(const std::byte* message, float share, bool first) {
    float scale = 0;
    std::memcpy(&scale, message + span_.scale_at(index_), sizeof(scale));
    const auto* codes = reinterpret_cast<const std::int8_t*>(message + span_.codes_at(index_));
    add(share * scale, first, [&](std::size_t at) HWY_ATTR {
      return hn::ConvertTo(Floats(), hn::PromoteTo(Integers(), hn::LoadU(Codes(), codes + at)));
    });
    std::fill(sums_.begin() + count_, sums_.begin() + padded_count_, 0);
  }

  /// Writes the sums' codes and scale. With `decodes`, it replaces the sums by what their codes stand for.
  HWY_INLINE void encode(std::byte* message, std::uint32_t counter, bool decodes) {
    const Floats floats;
    const Integers integers;
    const Counters counters;
    const kernels::BlockScale block = kernels::BlockScale::of(largest_bits());
    std::memcpy(message + span_.scale_at(index_), &block.scale, sizeof(block.scale));
    if (block.to_fixed == 0) sums_.fill(0);
    auto* codes = reinterpret_cast<std::int8_t*>(message + span_.codes_at(index_));
    auto next = hn::Iota(counters, counter);
    for (std::size_t at = 0; at < padded_count_; at += hn::Lanes(floats)) {
      auto noise = hn::Mul(hn::Xor(next, hn::ShiftRight<16>(next)), hn::Set(counters, kernels::kNoiseFactor1));
      noise = hn::Mul(hn::Xor(noise, hn::ShiftRight<15>(noise)), hn::Set(counters, kernels::kNoiseFactor2));
      next = hn::Add(next, hn::Set(counters, static_cast<std::uint32_t>(hn::Lanes(counters))));
      const auto fixed = hn::NearestInt(hn::Mul(hn::Load(floats, &sums_[at]), hn::Set(floats, block.to_fixed)));
      const auto jittered = hn::Add(fixed, hn::BitCast(integers, hn::ShiftRight<32 - kernels::kFractionBits>(noise)));
      const auto code = hn::Clamp(hn::ShiftRight<kernels::kFractionBits>(jittered),
                                  hn::Set(integers, -kernels::kLargestCode), hn::Set(integers, kernels::kLargestCode));
      hn::StoreU(hn::DemoteTo(Codes(), code), Codes(), codes + at);
      if (decodes) hn::Store(hn::Mul(hn::ConvertTo(floats, code), hn::Set(floats, block.scale)), floats, &sums_[at]);
    }
  }

  HWY_INLINE void store() {
    const Buffer result = elements_in(span_.to);
    prefetch(result);
    if (!direct_) return convert({sums_.data(), count_, DType::f32}, result.data, dtype_);
    for (std::size_t at = 0; at < count_; at += hn::Lanes(Floats())) {
      hn::StoreU(hn::Load(Floats(), &sums_[at]), Floats(), static_cast<float*>(result.data) + at);
    }
  }

 private:
  [[nodiscard]] Buffer elements_in(void* array) const {
    return part_of({array, span_.count, dtype_}, index_ * kernels::kBlockElements, count_);
  }

  /// Fetches a later block's elements, because the hardware prefetcher stops at each page boundary.
  void prefetch(const Buffer& elements) const {
    constexpr std::size_t kBlocksAhead = 4;
    if (elements.data == nullptr || (index_ + kBlocksAhead + 1) * kernels::kBlockElements > span_.count) return;
    const std::size_t block_bytes = size_bytes(elements);
    for (std::size_t at = 0; at < block_bytes; at += 64)
      __builtin_prefetch(bytes_of(elements) + (kBlocksAhead * block_bytes) + at, 0, 2);
  }

  template <class Load>
  HWY_INLINE void add(float factor, bool first, Load load) {
    const Floats floats;
    for (std::size_t at = 0; at < padded_count_; at += hn::Lanes(floats)) {
      const auto term = hn::Mul(load(at), hn::Set(floats, factor));
      hn::Store(first ? term : hn::Add(hn::Load(floats, &sums_[at]), term), floats, &sums_[at]);
    }
  }

  [[nodiscard]] HWY_INLINE std::uint32_t largest_bits() const {
    const Integers integers;
    auto largest = hn::Zero(integers);
    for (std::size_t at = 0; at < padded_count_; at += hn::Lanes(integers)) {
      largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(hn::Load(Floats(), &sums_[at]))));
    }
    return static_cast<std::uint32_t>(hn::GetLane(hn::MaxOfLanes(integers, largest)));
  }

  alignas(64) std::array<float, kernels::kBlockElements> sums_;
  std::array<float, kernels::kBlockElements> scratch_;
  const kernels::CodedSpan& span_;
  DType dtype_;
  std::size_t index_;
  std::size_t count_;
  std::size_t padded_count_;
  /// Whether vectors can load and store the caller's elements where they are.
  bool direct_;
};

}  // namespace

void recode_blocks(const kernels::CodedSpan& span, DType dtype, const kernels::Recoding& recoding) {
  for (std::size_t index = 0; index < kernels::blocks_of(span.count); ++index) {
    Block block(span, dtype, index);
    for (std::size_t term = 0; term < recoding.term_count; ++term) {
      if (term == recoding.plain_term) {
        block.add_plain(recoding.share_of(term), term == 0);
      } else {
        block.add_coded(recoding.messages + (term * recoding.stride_bytes), recoding.share_of(term), term == 0);
      }
    }
    if (recoding.coded_sum != nullptr)
      block.encode(recoding.coded_sum, recoding.counter_of(span, index), span.to != nullptr);
    if (span.to != nullptr) block.store();
  }
}

}  // namespace gradsync::detail::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradsync::detail::host {
namespace {

HWY_EXPORT(recode_blocks);

}  // namespace

void recode(const kernels::CodedSpan& span, DType dtype, const kernels::Recoding& recoding) {
  HWY_DYNAMIC_DISPATCH(recode_blocks)(span, dtype, recoding);
}

}  // namespace gradsync::detail::host
#endif
