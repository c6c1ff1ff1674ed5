#include "tools/cli/bench/pattern.hpp"

namespace gradsync::cli {
namespace {

constexpr std::size_t kPeriod = 1021;
/// bf16 represents every integer up to this exactly.
constexpr std::size_t kLargestSum = 256;

Gradient as_gradient(const Buffer& buffer) { return {buffer.data, buffer.count, buffer.dtype, buffer.device}; }

}  // namespace

std::vector<double> Pattern::of_rank(int rank) const {
  const auto ranks = static_cast<std::size_t>(ranks_);
  const auto self = static_cast<std::size_t>(rank);
  // With more than `kLargestSum` ranks, the ranks take turns to contribute, so that the sum stays within it.
  const std::size_t turns = (ranks + kLargestSum - 1) / kLargestSum;
  const std::size_t largest = std::max<std::size_t>(kLargestSum / ranks, 1);
  std::vector<double> values(kPeriod);
  for (std::size_t i = 0; i < kPeriod; ++i) {
    if ((i + self) % turns == 0)
      values[i] = static_cast<double>((((i + 1) * ((2 * self) + 3)) % kPeriod) % (largest + 1));
  }
  return values;
}

std::vector<double> Pattern::to_average(int rank) const {
  std::vector<double> values = of_rank(rank);
  for (double& value : values) value *= ranks_;
  return values;
}

std::vector<double> Pattern::sum() const {
  std::vector<double> total(kPeriod);
  for (int rank = 0; rank < ranks_; ++rank) std::ranges::transform(total, of_rank(rank), total.begin(), std::plus());
  return total;
}

void Pattern::write(const Buffer& buffer, std::span<const double> values) const {
  const Addend addend{values};
  memory_.for_each_chunk(as_gradient(buffer), Memory::Access::write,
                         [&](const HostChunk& chunk) { accumulate(chunk, {&addend, 1}, true); });
  memory_.wait();
}

std::uint64_t Pattern::count_wrong(const Buffer& buffer, std::span<const double> values, std::size_t begin) const {
  return compare_to(buffer, values, begin, 0);
}

std::uint64_t Pattern::count_wrong_mean(const Buffer& buffer, std::span<const double> values) const {
  return compare_to(buffer, values, 0, ranks_);
}

std::uint64_t Pattern::compare_to(const Buffer& buffer, std::span<const double> values, std::size_t begin,
                                  int roundings) const {
  const Addend addend{values};
  // The mean of equal terms is that term, and `compare` allows a rounding for each.
  const std::vector terms(static_cast<std::size_t>(std::max(roundings, 1)), std::span(&addend, 1));
  std::uint64_t wrong = 0;
  memory_.for_each_chunk(as_gradient(buffer), Memory::Access::read, [&](HostChunk chunk) {
    chunk.begin += begin;
    wrong += compare(chunk, terms, roundings == 0).wrong;
  });
  return wrong;
}

}  // namespace gradsync::cli
