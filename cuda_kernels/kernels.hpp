#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "cuda_kernels/signals.hpp"
#include "cuda_kernels/table.hpp"

namespace gradsync::kernels {

enum class Type : std::uint8_t { f64, f32, f16, bf16, byte };

/// What happens to each element on its way. The types are equal, or one is f32 and the other has 16 bits.
struct Transform {
  Type from = Type::f32;
  Type to = Type::f32;
  /// Applied in f32 (f64 for f64), before the one rounding to `to`. Bytes cannot be scaled.
  double scale = 1;
  /// In device memory, and optional. The scale is multiplied by `*weight`, and divided by `*total` unless that is 0.
  const double* weight = nullptr;
  const double* total = nullptr;
  /// In device memory, and optional. Nothing is copied while it is 0.
  const float* only_if = nullptr;
};

/// With this many blocks, a processor has 64 KiB of loads in flight. They take half of its threads, and up to all of
/// its registers.
inline constexpr int kBlocksPerProcessor = 4;

/// Where a kernel runs.
struct Queue {
  cudaStream_t stream = nullptr;
  std::size_t most_blocks = 512;
  /// Without one, or when it is full, every `kInlineEntries` segments take a launch.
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
  /// In device memory, and optional. Each term is multiplied by its weight in f64 and rounded, before it is added.
  const double* weights = nullptr;
  /// Likewise optional. Unless it is 0, the sum is divided by it in f64, in place of `divisor`.
  const double* total = nullptr;
  /// If given, the last term lies here instead.
  const void* last_term = nullptr;
};

cudaError_t sum_in_order(const OrderedSum& sum, Type type, const Queue& queue);

// A norm is formed in f64 in three steps, in an order that the segments' counts alone decide.

inline constexpr std::size_t kSubtotals = 256;
inline constexpr std::size_t kPartials = 512 * kSubtotals;

/// Adds the squares of what each segment's `from` points to, spread over `kPartials` sums.
cudaError_t add_squares(std::span<const Segment> segments, Type type, double* partials, cudaStream_t stream);
/// Makes `kSubtotals` of those.
cudaError_t subtotal(const double* partials, double* subtotals, cudaStream_t stream);
/// Writes the root of their sum, and then 1 if that is Inf or NaN and else 0, to both `result` and `copy`.
cudaError_t take_root(const double* subtotals, double* result, double* copy, cudaStream_t stream);

/// Adds the digest of each segment's `from` (see `digest_term`) to the 64-bit word that its `to` points to.
cudaError_t add_digests(std::span<const Segment> segments, std::size_t element_bytes, const Queue& queue);

/// Adds 1 to a counter in pinned memory, so that the host can see how far a stream has come.
cudaError_t tick(std::uint64_t* counter, cudaStream_t stream);

/// Writes other words if this rank has failed.
cudaError_t write_words(Words* to, const Words& words, const Signals* signals, cudaStream_t stream);

struct Comparison {
  const Words* seen = nullptr;
  Words expected{};
  /// The bits of each word that count.
  std::uint64_t mask = ~std::uint64_t{0};
  std::uint64_t id = 0;
  Signals* signals = nullptr;
};

/// If the words differ, reports `id` as the mismatch and holds the stream until the host sets `Signals::released`.
cudaError_t hold_unless_equal(const Comparison& comparison, cudaStream_t stream);

/// Makes this rank's token from `history` and the next count. The token to be summed is wrong if the rank has failed.
cudaError_t make_token(StepToken* token, std::uint64_t history, const Signals* signals, cudaStream_t stream);

struct TokenCheck {
  const StepToken* token = nullptr;
  std::uint64_t ranks = 0;
  float* skip = nullptr;
  /// Optional: the result of `take_root`.
  double* norm = nullptr;
  std::uint64_t id = 0;
  Signals* signals = nullptr;
};

/// Unless all ranks brought this rank's token, sets `skip`, flags the norm, and reports `id` as the mismatch.
cudaError_t check_token(const TokenCheck& check, cudaStream_t stream);

/// Loads every kernel on the current device. CUDA would otherwise load one at its first launch, which may wait for
/// running kernels, and so for a collective that is waiting for this host.
cudaError_t load_kernels();

}  // namespace gradsync::kernels
