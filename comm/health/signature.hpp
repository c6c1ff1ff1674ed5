#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "comm/base/arithmetic.hpp"

namespace gradsync::detail {

/// This ends the error for ranks that launched their buckets and other collectives in different orders.
inline constexpr const char* kOrderRule =
    "the ranks launched their collectives in different orders (a group and its Reducers share one order, which "
    "`overlap = false` makes independent of the hooks)";

/// What diagnosis needs to know of an operation's type. comm/group/operation.hpp has the operations themselves.
enum class Kind : std::uint8_t {
  /// A collective that writes straight into the caller's buffers, which may be weights: broadcast and allgather.
  overwriting,
  /// The collective that ends a step on NCCL.
  token,
  /// Any other collective.
  collective,
  send,
  recv,
  local,
};

constexpr bool is_collective(Kind kind) { return kind <= Kind::collective; }

/// What must be equal about an operation on all ranks that take part in it.
struct Signature {
  /// Makes the signature of a collective without buffers, such as a split. `what` must be a string literal.
  static Signature of(const char* what, Kind kind = Kind::collective);
  static Signature of(const char* what, Kind kind, std::span<const Buffer> buffers, int peer = -1,
                      const std::optional<Arithmetic>& arithmetic = {});

  /// Returns, for example, "allreduce (mean) of 1000 f32 elements".
  [[nodiscard]] std::string text() const;

  const char* what = "";
  Kind kind = Kind::collective;
  /// The type of the first buffer, and the element count of all together.
  DType dtype = DType::u8;
  std::size_t count = 0;
  /// How many buffers there are, if they are compared.
  std::optional<std::size_t> buffers{};
  /// The root of a broadcast or the other end of a message, and else -1.
  int peer = -1;
  std::optional<Arithmetic> arithmetic{};
  /// The offset of the first buffer that lies in an NCCL symmetric window.
  std::optional<std::size_t> arena_offset{};
  /// A hash of all the above, and of each buffer's own type and count.
  std::uint64_t digest = 0;
};

}  // namespace gradsync::detail
