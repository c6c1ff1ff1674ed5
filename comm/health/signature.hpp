#pragma once

#include <fmt/core.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "comm/base/arithmetic.hpp"
#include "comm/base/hash.hpp"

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
  static Signature of(const char* what, Kind kind = Kind::collective) {
    return {.what = what, .kind = kind, .digest = hash_text(what)};
  }

  static Signature of(const char* what, Kind kind, std::span<const Buffer> buffers, int peer = -1,
                      const std::optional<Arithmetic>& arithmetic = {}) {
    const DType dtype = buffers.empty() ? DType::u8 : buffers[0].dtype;
    std::uint64_t digest = mix(hash_text(what), peer);
    if (arithmetic) {
      digest = mix(digest, arithmetic->op, std::bit_cast<std::uint64_t>(arithmetic->scale), arithmetic->deterministic,
                   arithmetic->wire.value_or(dtype));
    }
    for (const Buffer& buffer : buffers) digest = mix(digest, buffer.dtype, buffer.count);
    return {what, kind, dtype, total_count(buffers), buffers.size(), peer, arithmetic, std::nullopt, digest};
  }

  /// Returns, for example, "allreduce (mean) of 1000 f32 elements".
  [[nodiscard]] std::string text() const {
    std::string text = what;
    if (!buffers) return text;
    if (arithmetic) {
      text += fmt::format(" ({}{}{})", arithmetic->deterministic ? "deterministic " : "", name_of(arithmetic->op),
                          arithmetic->scale == 1 ? "" : fmt::format(" scaled by {}", arithmetic->scale));
    }
    text += fmt::format(" of {} {} elements", count, name_of(dtype));
    const DType wire = arithmetic && arithmetic->wire ? arithmetic->wire_type(dtype, Summation::in_transit) : dtype;
    if (wire != dtype) text += fmt::format(" sent as {}", name_of(wire));
    if (*buffers > 1) text += fmt::format(" in {} buffers", *buffers);
    if (arena_offset) text += fmt::format(" at byte {} of a Reducer's arena", *arena_offset);
    if (peer >= 0) text += fmt::format(" {} rank {}", kind == Kind::send ? "to" : "from", peer);
    return text;
  }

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
