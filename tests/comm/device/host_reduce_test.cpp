// Tests the host's SIMD reduction on every instruction set that this processor supports.
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <list>
#include <numeric>

#include "comm/device/host/recode.hpp"
#include "comm/device/host/reduce.hpp"
#include "tests/support/recoding.hpp"

namespace gradsync::test {
namespace {

class HostReduce : public testing::TestWithParam<std::int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  /// Reduces `terms` into `copies` destinations and returns their contents. Each destination has a guard element at its
  /// end, which must not be overwritten.
  static std::vector<Values> reduce(const std::vector<Values>& terms, detail::host::Reduction reduction,
                                    std::size_t copies) {
    std::vector<std::vector<std::byte>> memory;
    memory.reserve(terms.size() + copies);
    std::vector<const void*> sources;
    std::vector<void*> destinations;
    reduction.count = terms[0].size();
    std::ranges::transform(terms, std::back_inserter(sources), [&](const Values& term) {
      return memory.emplace_back(encode(term, reduction.from)).data();
    });
    while (destinations.size() < copies)
      destinations.push_back(memory.emplace_back(encode(Values(reduction.count + 1, 99), reduction.to)).data());
    reduction.sources = sources;
    reduction.destinations = destinations;
    detail::host::reduce(reduction);

    std::vector<Values> results;
    for (const auto& bytes : std::span(memory).last(copies)) {
      Values& result = results.emplace_back(decode(bytes, reduction.to));
      EXPECT_EQ(result.back(), 99);
      result.pop_back();
    }
    return results;
  }

  static Values every_value(DType dtype) {
    std::vector<std::uint16_t> bits(1 << 16);
    std::iota(bits.begin(), bits.end(), 0);
    return decode(std::as_bytes(std::span(bits)), dtype);
  }
};

TEST_P(HostReduce, GivesTheReferenceBits) {
  for (const DType dtype : kFloats) {
    for (const std::size_t ranks : {1U, 2U, 3U, 5U}) {
      for (const std::size_t count : {0U, 1U, 31U, 64U, 1003U}) {
        std::vector<Values> terms(ranks);
        for (std::size_t rank = 0; rank < ranks; ++rank) terms[rank] = random_values(rank, count, dtype);
        for (const double scale : {1.0, 0.3}) {
          const Values expected = reference(terms, dtype, {.op = ReduceOp::mean, .scale = scale});
          for (const Values& got : reduce(
                   terms, {.from = dtype, .to = dtype, .divisor = static_cast<double>(ranks), .scale = scale}, ranks)) {
            EXPECT_TRUE(same(got, expected)) << ranks << " ranks of " << name_of(dtype);
          }
        }
      }
    }
  }
}

TEST_P(HostReduce, AppliesWeightsInF64) {
  const Values weights{0.1, 16777217, 3};
  for (const DType dtype : kFloats) {
    std::vector<Values> terms{random_values(1, 1003, dtype), random_values(2, 1003, dtype),
                              random_values(3, 1003, dtype)};
    terms[1].front() = terms[1].back() = rounded({1e38}, dtype)[0];
    const Values got =
        reduce(terms, {.from = dtype, .to = dtype, .divisor = 0.1 + 16777217 + 3, .weights = weights}, 1)[0];
    EXPECT_TRUE(same(got, weighted_reference(terms, weights, dtype))) << name_of(dtype);
  }
}

TEST_P(HostReduce, WidensEvery16BitValueExactly) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Values all = every_value(dtype);
    EXPECT_TRUE(same(reduce({all}, {.from = dtype, .to = DType::f32}, 1)[0], all));
    EXPECT_TRUE(same(reduce({all, Values(all.size())}, {.from = dtype, .to = dtype}, 2)[1], all));
  }
}

// The inputs are raw bit patterns, so that every NaN payload is tested in both halves of a 32-bit word.
TEST_P(HostReduce, AveragesEveryBf16Value) {
  std::vector<std::uint16_t> bits(2 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  for (const std::size_t apart : {0U, 1U, 389U, 32768U, 40001U}) {
    const std::array terms{std::span(bits).first(1 << 16), std::span(bits).subspan(apart, 1 << 16)};
    const std::array<const void*, 2> sources{terms[0].data(), terms[1].data()};
    std::vector<std::uint16_t> mean(1 << 16);
    void* const destination = mean.data();
    detail::host::reduce({.sources = sources,
                          .from = DType::bf16,
                          .destinations = {&destination, 1},
                          .to = DType::bf16,
                          .count = mean.size(),
                          .divisor = 2});
    const auto values = [](std::span<const std::uint16_t> all) { return decode(std::as_bytes(all), DType::bf16); };
    EXPECT_TRUE(
        same(values(mean), reference({values(terms[0]), values(terms[1])}, DType::bf16, {.op = ReduceOp::mean})))
        << apart;
  }
}

TEST_P(HostReduce, RoundsEveryTieToEvenAndOverflowsToInf) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Values all = every_value(dtype);
    Values wide{65519.996, 65520, -65520, 1e30, 3.4e38, 1e-40, std::nan("")};
    for (std::size_t i = 1; i < all.size(); ++i) {
      const auto tie = static_cast<float>((all[i - 1] / 2) + (all[i] / 2));
      wide.insert(wide.end(), {std::nextafter(tie, -HUGE_VALF), tie, std::nextafter(tie, HUGE_VALF)});
    }
    wide = rounded(wide, DType::f32);
    EXPECT_TRUE(same(reduce({wide}, {.from = DType::f32, .to = dtype}, 1)[0], rounded(wide, dtype)));
  }
}

TEST_P(HostReduce, TheEightBitWireHasTheBitsOfTheScalarVersion) {
  std::list<std::vector<std::byte>> owned;
  const auto memory = [&](const Values& values, DType dtype) {
    return Buffer{owned.emplace_back(encode(values, dtype)).data(), values.size(), dtype};
  };
  const auto read = [](const Buffer& buffer) {
    return decode({static_cast<const std::byte*>(buffer.data), buffer.count * size_of(buffer.dtype)}, buffer.dtype);
  };
  check_recoding(memory, read, detail::host::recode);
}

INSTANTIATE_TEST_SUITE_P(, HostReduce, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace gradsync::test
