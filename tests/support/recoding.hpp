// A plain scalar version of the 8-bit wire, against which the host's SIMD code and the GPU's kernel are compared.
#pragma once

#include <cmath>

#include "cuda_kernels/quantization.hpp"
#include "tests/support/numbers.hpp"

namespace gradsync::test {

/// Returns what the codes of `values` stand for.
inline Values coded(Values values, std::uint64_t seed, std::uint64_t key) {
  for (std::size_t begin = 0; begin < values.size(); begin += 256) {
    const auto block = std::span(values).subspan(begin, std::min<std::size_t>(256, values.size() - begin));
    float largest = 0x1p-100F;
    for (const double value : block)
      largest = std::max(largest, std::isnan(value) ? HUGE_VALF : std::abs(static_cast<float>(value)));
    auto counter = static_cast<std::uint32_t>(kernels::digest_term(seed, key + begin));
    for (double& value : block) {
      const double fixed = std::nearbyint(static_cast<float>(value) * (127 * 65536.0F / largest));
      const double code = std::clamp(std::floor((fixed + kernels::noise(counter++)) / 65536), -127.0, 127.0);
      value = std::isinf(largest) ? std::nan("") : static_cast<float>(code) * (largest / 127);
    }
  }
  return values;
}

/// Codes a term, adds it to a plain one, codes the sum and decodes that, for each type and for spans that end anywhere
/// in a block. `memory(values, dtype)` returns a buffer, `read` its values, and `recode(span, dtype, recoding)` is the
/// code under test.
template <class Memory, class Read, class Recode>
void check_recoding(Memory memory, Read read, Recode recode) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const std::size_t count : {1U, 21U, 256U, 4500U}) {
      Values first = random_values(count, count, dtype);
      if (count > 1000) first[700] = HUGE_VAL;
      const Values second = random_values(count + 1, count, dtype);
      Values expected = coded(first, 5, 9);
      for (std::size_t i = 0; i < count; ++i)
        expected[i] = (static_cast<float>(expected[i]) * 0.5F) + (static_cast<float>(second[i]) * 0.5F);
      expected = rounded(coded(expected, 6, 9), dtype);
      expected.push_back(99);

      const std::size_t message_bytes = kernels::coded_bytes(count);
      auto* term = static_cast<std::byte*>(memory(Values(message_bytes / 4, -1), DType::i64).data);
      std::byte* sum = term + message_bytes;
      const Buffer kept = memory(Values(count + 1, 99), dtype);
      const Buffer decoded = memory(Values(count + 1, 99), dtype);
      recode({memory(first, dtype).data, nullptr, count, 0, 9}, dtype, {.plain_term = 0, .coded_sum = term, .seed = 5});
      recode({memory(second, dtype).data, kept.data, count, 0, 9}, dtype,
             {.term_count = 2, .messages = term, .plain_term = 1, .coded_sum = sum, .factor = 0.5F, .seed = 6});
      recode({nullptr, decoded.data, count}, dtype, {.messages = sum});
      for (const Buffer& result : {kept, decoded})
        EXPECT_TRUE(same(read(result), expected)) << name_of(dtype) << ' ' << count;
    }
  }
}

}  // namespace gradsync::test
