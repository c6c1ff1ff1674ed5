#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/buffer.hpp>
#include <gradsync/config.hpp>

namespace gradsync {

/// A parameter's position in the list given to the Reducer.
using ParameterId = std::size_t;

/// A view of a gradient: `count` contiguous elements, which it does not own.
struct Gradient {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::f32;
  Device device{};
};

/// A view of some rows of a sparse gradient. A row is all the elements that have the same first index.
struct SparseRows {
  Buffer indices{nullptr, 0, DType::i64};  ///< The rows' numbers, as `i64`.
  Buffer values{};                         ///< The rows, one after another, in the parameter's type.
};

/// The value of `Parameter::hooks` for a number that is not known in advance. The gradient is then ready at `finish`.
inline constexpr int kUnknownHooks = -1;

/// Describes one of the model's parameters to the Reducer.
struct Parameter {
  std::string name{};                 ///< The name that error messages and files use.
  std::vector<std::int64_t> shape{};  ///< It is empty for a scalar. A dimension may be 0.
  DType dtype = DType::f32;           ///< The gradient's type, which must be floating-point.
  /// How often `mark_ready` is called for it in one pass, which is more than once for a tied weight.
  int hooks = 1;
  /// The caller's memory for the gradient, which must outlive the Reducer. Set it with `Storage::inplace` only.
  std::optional<Gradient> gradient{};
  /// If not 0, the gradient is sparse, as an embedding table's is, and this is the most rows that a rank gives between
  /// two reductions, duplicates included. See `HookOptions::rows` and `Step::rows`. No memory is taken for a dense
  /// gradient, and `storage`, `sharded`, `wire_dtype` and `comm_hook` do not apply to it.
  std::size_t sparse_rows = 0;
};

/// Returns the product of the shape. Throws `UsageError` for a negative dimension, or for more than 2^44 elements.
GRADSYNC_API std::size_t element_count(const Parameter& parameter);

/// Gradients of one type that are reduced by one collective.
struct Bucket {
  std::vector<ParameterId> parameters{};
};

/// The buckets, in the order in which they are launched. Every parameter is in exactly one.
struct Plan {
  std::vector<Bucket> buckets{};
};

}  // namespace gradsync
