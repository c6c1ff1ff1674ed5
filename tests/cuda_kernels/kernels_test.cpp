// Tests the CUDA kernels, on a GPU or on the simulated device.
#include "cuda_kernels/kernels.hpp"

#include <cmath>
#include <numeric>

#include "comm/device/cuda/kernel_calls.hpp"
#include "comm/device/host/memory.hpp"
#include "tests/support/machine.hpp"
#include "tests/support/recoding.hpp"

namespace gradsync::test {
namespace {

using detail::cuda::kernel_type;
using kernels::Segment;

class Kernels : public testing::Test {
 protected:
  void SetUp() override {
    if (device_count() == 0) GTEST_SKIP() << "no GPU";
    machine_ = std::make_unique<Machine>(Device::cuda(0));
  }

  static cudaStream_t stream() { return detail::cuda::native(current_stream(Device::cuda(0))); }
  static detail::cuda::Kernels make_kernels() {
    return {Device::cuda(0), std::chrono::seconds(30), current_stream(Device::cuda(0))};
  }

  /// Copies segments of these lengths between every pair of alignments, and checks that the gap after each segment is
  /// not overwritten.
  void check_copy(DType from, DType to, double scale, const std::vector<std::size_t>& lengths,
                  const kernels::Queue& queue = {stream()}) {
    constexpr double kGap = 99;
    std::size_t total = 0;
    for (const std::size_t length : lengths) total += length + 16;
    const Values values = random_values(1, total, from);
    const Buffer source = machine_->buffer(values, from);
    const Buffer target = machine_->buffer(Values(total, kGap), to);

    Values expected(total, kGap);
    std::vector<Segment> segments;
    std::size_t at = 0;
    for (const std::size_t length : lengths) {
      const std::size_t read = at + (segments.size() % 8);
      const std::size_t written = at + (segments.size() / 8 % 8);
      const bool zeros = segments.size() % 11 == 10;
      segments.push_back(
          {zeros ? nullptr : part(source, read, length).data, part(target, written, length).data, length});
      for (std::size_t i = 0; i < length; ++i) {
        const double value = zeros ? 0 : values[read + i];
        expected[written + i] =
            from == DType::f64 ? value * scale : static_cast<float>(value) * static_cast<float>(scale);
      }
      at += length + 16;
    }
    ASSERT_EQ(kernels::copy_segments(segments, {kernel_type(from), kernel_type(to), scale}, queue), cudaSuccess);
    EXPECT_TRUE(same(machine_->read(target), rounded(expected, to))) << name_of(from) << " to " << name_of(to);
  }

  std::unique_ptr<Machine> machine_;
};

TEST_F(Kernels, TheEightBitWireHasTheBitsOfTheScalarVersion) {
  const auto kernels = make_kernels();
  check_recoding([&](const Values& values, DType dtype) { return machine_->buffer(values, dtype); },
                 [&](const Buffer& buffer) { return machine_->read(buffer); },
                 [&](const kernels::CodedSpan& span, DType dtype, const kernels::Recoding& recoding) {
                   kernels.recode({&span, 1}, dtype, recoding);
                 });
}

TEST_F(Kernels, RowsAreSummedWithTheirWeights) {
  const std::array<kernels::RowTerm, 3> terms{{{2, 1}, {0, 3}, {1, 1}}};
  const Buffer uploaded = machine_->buffer(decode(std::as_bytes(std::span(terms)), DType::f64), DType::f64);
  const auto* starts = static_cast<const std::uint64_t*>(machine_->buffer({0, 2, 3}, DType::i64).data);
  for (const DType dtype : kFloats) {
    const Buffer results = machine_->buffer(Values(5, 99), dtype);
    make_kernels().sum_rows({machine_->buffer({1, 2, 3, 4, 5, 6}, dtype).data, results.data, 2, 2, starts,
                             static_cast<const kernels::RowTerm*>(uploaded.data), 2},
                            dtype);
    EXPECT_EQ(machine_->read(results), (Values{4, 6, 1.5, 2, 99}));
  }
}

TEST_F(Kernels, CopyScaleAndCastAtEveryAlignment) {
  for (const auto& [from, to] : {std::pair{DType::f64, DType::f64},
                                 {DType::f32, DType::f32},
                                 {DType::f16, DType::f16},
                                 {DType::bf16, DType::bf16},
                                 {DType::f32, DType::f16},
                                 {DType::f32, DType::bf16},
                                 {DType::f16, DType::f32},
                                 {DType::bf16, DType::f32}}) {
    for (const std::size_t length : {1U, 7U, 45U}) {
      for (const double scale : {1.0, 1.0 / 3}) check_copy(from, to, scale, std::vector<std::size_t>(64, length));
    }
    check_copy(from, to, 0.5, {0, 8191, 0, 8192, 8193, 20001, 3});
  }
  check_copy(DType::u8, DType::u8, 1, std::vector<std::size_t>(64, 77));
}

TEST_F(Kernels, CopyMoreSegmentsThanFitInTheKernelArguments) {
  const detail::cuda::Kernels with_cache = make_kernels();
  // The last segment table is too large for the cache.
  for (const std::size_t count : {kernels::kInlineEntries, kernels::kInlineEntries + 1, 2001UL, 2001UL, 33'000UL}) {
    check_copy(DType::f32, DType::f32, 2, std::vector<std::size_t>(count, 5), with_cache.queue());
  }
  check_copy(DType::f32, DType::f32, 2, std::vector<std::size_t>(2001, 5));
}

TEST_F(Kernels, CopyMoreTilesThanThereAreBlocks) {
  check_copy(DType::f64, DType::f64, 2, {90'001, 3, 9000}, {stream(), 7});
}

TEST_F(Kernels, SumSquaresToTheSameBitsAtEveryAlignment) {
  detail::cuda::Kernels kernels = make_kernels();
  std::optional<Values> first;
  for (const std::size_t shift : {0U, 3U, 7U}) {
    std::vector<Buffer> buffers;
    double expected = 0;
    for (const DType dtype : kFloats) {
      for (const std::size_t count : {0U, 1U, 13U, 20'001U}) {
        Values values = random_values(count, count, dtype);
        for (const double value : values) expected += value * value;
        values.insert(values.begin(), shift, std::nan(""));
        values.push_back(std::nan(""));
        buffers.push_back(part(machine_->buffer(values, dtype), shift, count));
      }
    }
    const Values subtotals = machine_->read(kernels.sum_squares(buffers));
    EXPECT_NEAR(std::accumulate(subtotals.begin(), subtotals.end(), 0.0), expected, 1e-12 * expected);
    EXPECT_EQ(subtotals, first.value_or(subtotals));
    first = subtotals;
  }
}

TEST_F(Kernels, DigestAsTheHostDoes) {
  detail::cuda::Kernels kernels = make_kernels();
  std::vector<Buffer> buffers;
  std::vector<std::uint64_t> expected;
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16, DType::u8}) {
    for (const std::size_t count : {0U, 5U, 70'001U}) {
      const Values values = random_values(count, count, dtype);
      std::vector<std::byte> bytes = encode(values, dtype);
      buffers.push_back(machine_->buffer(values, dtype));
      expected.push_back(detail::host::digest({bytes.data(), count, dtype}));
    }
  }
  const Buffer digests = machine_->buffer(Values(expected.size()), DType::i64);
  kernels.digest(buffers, static_cast<std::uint64_t*>(digests.data));
  const std::vector<std::byte> got = encode(machine_->read(detail::as_bytes(digests)), DType::u8);
  EXPECT_TRUE(std::ranges::equal(got, std::as_bytes(std::span(expected))));
}

TEST_F(Kernels, CopyOnlyIfAFlagIsSet) {
  for (const double set : {0.0, 1.0}) {
    const Buffer data = machine_->buffer({8, -8, 2});
    const Segment zeros{nullptr, data.data, data.count};
    const auto* flag = static_cast<const float*>(machine_->buffer({set}).data);
    ASSERT_EQ(kernels::copy_segments({&zeros, 1}, {.only_if = flag}, {stream()}), cudaSuccess);
    EXPECT_TRUE(same(machine_->read(data), set == 0 ? Values{8, -8, 2} : Values(3)));
  }
}

TEST_F(Kernels, SumInRankOrder) {
  for (const DType dtype : kFloats) {
    for (const std::size_t count : {1U, 13U, 5000U}) {
      std::vector<Values> terms(3);
      Values strided;
      for (Values& term : terms) {
        term = random_values(strided.size(), count, dtype);
        strided.insert(strided.end(), term.begin(), term.end());
        strided.push_back(std::nan(""));
      }
      const Buffer result = machine_->buffer(Values(count + 1, 99), dtype);
      const kernels::OrderedSum sum{machine_->buffer(strided, dtype).data, 3, count + 1, result.data, count, 3, 0.7};
      ASSERT_EQ(kernels::sum_in_order(sum, kernel_type(dtype), {stream()}), cudaSuccess);
      Values expected = reference(terms, dtype, {.op = ReduceOp::mean, .scale = 0.7});
      expected.push_back(99);
      EXPECT_TRUE(same(machine_->read(result), expected)) << name_of(dtype);
    }
  }
}

}  // namespace
}  // namespace gradsync::test
