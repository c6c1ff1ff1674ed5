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

/// Where a gradient lies: `count` elements in a row, not owned.
struct Gradient {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::f32;
  Device device{};
};

/// For `Parameter::hooks`: the number is not known beforehand, so the gradient is ready only at `finish`.
inline constexpr int kUnknownHooks = -1;

struct Parameter {
  /// For messages and files.
  std::string name{};
  /// Empty for a scalar. A dimension may be 0.
  std::vector<std::int64_t> shape{};
  /// A floating-point type.
  DType dtype = DType::f32;
  /// How often `mark_ready` is called in one pass: more than once for a tied weight.
  int hooks = 1;
  /// With `Storage::inplace`, and only then: the caller's memory, which must outlive the Reducer.
  std::optional<Gradient> gradient{};
};

/// The product of the shape. Throws `UsageError` for a negative dimension, or for more than 2^44 elements.
GRADSYNC_API std::size_t element_count(const Parameter& parameter);

/// Gradients of one type that are reduced by one collective.
struct Bucket {
  std::vector<ParameterId> parameters{};
};

/// Buckets in the order in which they are launched. Every parameter is in exactly one.
struct Plan {
  std::vector<Bucket> buckets{};
};

}  // namespace gradsync
