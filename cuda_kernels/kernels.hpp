#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda_kernels/quantization.hpp"
#include "cuda_kernels/row_sum.hpp"
#include "cuda_kernels/signals.hpp"
#include "cuda_kernels/table.hpp"

namespace gradsync::kernels {

enum class Type : std::uint8_t { f64, f32, f16, bf16, byte };

/// How a copy casts and scales each element. The types are equal, or one is f32 and the other has 16 bits.
struct Transform {
  Type from = Type::f32;
  Type to = Type::f32;
  /// The scale is applied in f32 (f64 for f64), before the one rounding to `to`. Bytes cannot be scaled.
  double scale = 1;
  /// Optional device pointers. The scale is multiplied by `*weight`, and divided by `*total` unless that is 0.
  const double* weight = nullptr;
  const double* total = nullptr;
  /// An optional device pointer. The kernel copies nothing if the value there is 0.
  const float* only_if = nullptr;
};

/// With this many blocks, an SM has 64 KiB of loads in flight. They use half its threads and up to all its registers.
inline constexpr int kBlocksPerProcessor = 4;

/// The stream, the grid limit and the table cache with which a kernel is launched.
struct Queue {
  cudaStream_t stream = nullptr;
  std::size_t most_blocks = 512;
  /// If the cache is null or full, the kernel is launched once for every `kInlineEntries` segments.
  TableCache* tables = nullptr;
};

/// Packs, unpacks, casts, scales in place or zeroes.
cudaError_t copy_segments(std::span<const Segment> segments, const Transform& transform, const Queue& queue);

/// `result[i] = (terms[i] + terms[stride + i] + ...) / divisor * scale`, added left to right in f32 (f64 for f64)
/// and rounded once to nearest even.
struct OrderedSum {
  const void* terms = nullptr;
  std::size_t term_count = 0;
  std::size_t stride = 0;
  void* result = nullptr;
  std::size_t count = 0;
  double divisor = 1;
  double scale = 1;
  /// An optional device array. Each term is multiplied by its weight in f64 and rounded, before it is added.
  const double* weights = nullptr;
  /// An optional device pointer. Unless `*total` is 0, the sum is divided by it in f64, in place of `divisor`.
  const double* total = nullptr;
  /// If this is not null, the last term is read from here and not from `terms`.
  const void* last_term = nullptr;
};

cudaError_t sum_in_order(const OrderedSum& sum, Type type, const Queue& queue);

/// Encodes, sums or decodes spans of f32, f16 or bf16 for the 8-bit wire.
cudaError_t recode(std::span<const CodedSpan> spans, const Recoding& recoding, Type type, const Queue& queue);

cudaError_t sum_rows(const RowSum& sum, Type type, const Queue& queue);

// The next three functions compute an L2 norm in f64. The order of additions depends only on the segments' counts.

inline constexpr std::size_t kSubtotals = 256;
inline constexpr std::size_t kPartials = 512 * kSubtotals;

/// Adds the squares of what each segment's `from` points to, spread over `kPartials` sums.
cudaError_t add_squares(std::span<const Segment> segments, Type type, double* partials, cudaStream_t stream);
/// Reduces the `kPartials` partial sums to `kSubtotals` subtotals.
cudaError_t subtotal(const double* partials, double* subtotals, cudaStream_t stream);
/// Writes two values to both `result` and `copy`: the norm, and a flag that is 1 if it is Inf or NaN and else 0.
cudaError_t take_root(const double* subtotals, double* result, double* copy, cudaStream_t stream);

/// Adds the digest of each segment's `from` (see `digest_term`) to the 64-bit word that its `to` points to.
cudaError_t add_digests(std::span<const Segment> segments, std::size_t element_bytes, const Queue& queue);

/// Adds 1 to a counter in pinned memory, so that the host can see how far a stream has come.
cudaError_t tick(std::uint64_t* counter, cudaStream_t stream);

/// Writes `words` to `to`, or their complements if this rank has failed, so that its peers see a mismatch.
cudaError_t write_words(Words* to, const Words& words, const Signals* signals, cudaStream_t stream);

struct Comparison {
  const Words* seen = nullptr;
  Words expected{};
  /// Only the bits that are set in this mask are compared.
  std::uint64_t mask = ~std::uint64_t{0};
  std::uint64_t id = 0;
  Signals* signals = nullptr;
};

/// If the words differ, reports `id` as the mismatch and holds the stream until the host sets `Signals::released`.
cudaError_t hold_unless_equal(const Comparison& comparison, cudaStream_t stream);

/// Makes the step's token, a hash of `history` and a counter. A failed rank deliberately contributes a wrong one.
cudaError_t make_token(StepToken* token, std::uint64_t history, const Signals* signals, cudaStream_t stream);

struct TokenCheck {
  const StepToken* token = nullptr;
  std::uint64_t ranks = 0;
  float* skip = nullptr;
  /// If not null, the two values that `take_root` wrote. A failed check sets them to a norm of 0 and a flag of 1.
  double* norm = nullptr;
  std::uint64_t id = 0;
  Signals* signals = nullptr;
};

/// Checks that the allreduced token is `ranks` times this rank's. If not, sets `skip` and reports `id` as the mismatch.
cudaError_t check_token(const TokenCheck& check, cudaStream_t stream);

/// Loads every kernel on the current device. CUDA would otherwise load one at its first launch, which may wait for
/// running kernels, and so for a collective that is waiting for this host.
cudaError_t load_kernels();

}  // namespace gradsync::kernels
