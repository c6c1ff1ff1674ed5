#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "comm/group/operation.hpp"

namespace gradsync::detail {

/// Ends the message about ranks whose buckets have crossed with other collectives.
inline constexpr const char* kOrderRule =
    "the ranks launched their collectives in different orders (a group and its Reducers share one order, which "
    "`overlap = false` makes independent of the hooks)";

/// What must be equal about an operation on all ranks that take part in it.
struct Signature {
  static Signature of(const Operation& operation);
  /// For a blocking call that has no buffers, such as a split. `what` is a string literal.
  static Signature of(const char* what);

  /// "allreduce (mean) of 1000 f32 elements".
  [[nodiscard]] std::string text() const;

  const char* what = "";
  Kind kind = Kind::barrier;
  /// Of the first buffer.
  DType dtype = DType::u8;
  std::size_t count = 0;
  std::size_t buffers = 0;
  int peer = 0;
  Arithmetic arithmetic{};
  /// Where the first buffer that lies in a symmetric window begins in it.
  std::optional<std::size_t> arena_offset{};
  /// Of all the above, and of each buffer's own type and count.
  std::uint64_t digest = 0;
};

}  // namespace gradsync::detail
