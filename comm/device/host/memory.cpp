#include "comm/device/host/memory.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "comm/device/host/reduce.hpp"
#include "cuda_kernels/digest_term.hpp"

namespace gradsync::detail::host {
namespace {

template <class Word>
std::uint64_t digest_words(const Buffer& buffer) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < buffer.count; ++i) {
    Word bits = 0;
    std::memcpy(&bits, bytes_of(buffer) + (i * sizeof(Word)), sizeof(Word));
    sum += kernels::digest_term(bits, i);
  }
  return sum;
}

}  // namespace

std::shared_ptr<void> allocate(std::size_t size_bytes) {
  void* data = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), fmt::format("allocating {} bytes", size_bytes));
  }
  madvise(data, size_bytes, MADV_HUGEPAGE);
  return {data, [size_bytes](void* mapped) { munmap(mapped, size_bytes); }};
}

void copy_segments(std::span<const Segment> segments, DType dtype) {
  for (const Segment& segment : segments) {
    if (segment.count == 0 || segment.from == segment.to) continue;
    if (segment.from == nullptr) {
      std::memset(segment.to, 0, segment.count * size_of(dtype));
    } else {
      std::memcpy(segment.to, segment.from, segment.count * size_of(dtype));
    }
  }
}

std::uint64_t digest(const Buffer& buffer) {
  switch (size_of(buffer.dtype)) {
    case 1: return digest_words<std::uint8_t>(buffer);
    case 2: return digest_words<std::uint16_t>(buffer);
    case 4: return digest_words<std::uint32_t>(buffer);
    default: return digest_words<std::uint64_t>(buffer);
  }
}

void HostWork::weigh(std::span<const Segment> segments, DType dtype, double scale, const double* weight,
                     const double* total) const {
  const double factor = scale * (total != nullptr && *total != 0 ? *weight / *total : *weight);
  for (const auto& [from, to, count] : segments) {
    reduce(
        {.sources = {&from, 1}, .from = dtype, .destinations = {&to, 1}, .to = dtype, .count = count, .scale = factor});
  }
}

void HostWork::sum_rows(const kernels::RowSum& sum, DType dtype) {
  const std::size_t row_bytes = sum.width * size_of(dtype);
  for (std::size_t result = 0; result < sum.result_count; ++result) {
    rows_.clear();
    weights_.clear();
    for (const auto& [row, weight] : std::span(sum.terms + sum.starts[result], sum.terms + sum.starts[result + 1])) {
      rows_.push_back(static_cast<const std::byte*>(sum.rows) + (row * row_bytes));
      weights_.push_back(weight);
    }
    if (std::ranges::all_of(weights_, [](double weight) { return weight == 1; })) weights_.clear();
    void* to = static_cast<std::byte*>(sum.results) + (result * row_bytes);
    reduce({rows_, dtype, {&to, 1}, dtype, sum.width, ReduceOp::sum, sum.divisor, 1, weights_});
  }
}

Buffer HostWork::sum_squares(std::span<const Buffer> buffers) {
  sum_ = 0;
  for (const Buffer& buffer : buffers) sum_ += host::sum_squares(buffer);
  return {&sum_, 1, DType::f64};
}

}  // namespace gradsync::detail::host
