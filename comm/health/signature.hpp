#pragma once

#include <fmt/core.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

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
  /// Several sends and receives at once.
  send_recv,
  local,
};

constexpr bool is_collective(Kind kind) { return kind <= Kind::collective; }

/// One direction between this rank and another.
struct Route {
  int peer = 0;
  bool sends = false;
  /// For error messages, the type of its first buffer and the count of all.
  DType dtype = DType::u8;
  std::size_t count = 0;
};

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

  /// Makes the signature of a collective in which each rank knows only the counts that it sends and receives itself.
  static Signature of_unequal(const char* what, Kind kind, DType dtype, int root = -1) {
    return {.what = what,
            .kind = kind,
            .dtype = dtype,
            .peer = root,
            .digest = mix(hash_text(what), dtype, root),
            .counts_unknown = true};
  }

  /// Returns, for example, "allreduce (mean) of 1000 f32 elements".
  [[nodiscard]] std::string text() const {
    std::string text = what;
    for (const Route& route : routes) {
      text += fmt::format("{} {} {} {} rank {}", &route == routes.data() ? " of" : " and", route.count,
                          name_of(route.dtype), route.sends ? "to" : "from", route.peer);
    }
    if (counts_unknown) return fmt::format("{} of {} elements{}", text, name_of(dtype), peer_text());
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
    return text + peer_text();
  }

  [[nodiscard]] std::string peer_text() const {
    const bool gives = kind == Kind::send || kind == Kind::collective;
    return peer < 0 ? "" : fmt::format(" {} rank {}", gives ? "to" : "from", peer);
  }

  const char* what = "";
  Kind kind = Kind::collective;
  /// The type of the first buffer, and the element count of all together.
  DType dtype = DType::u8;
  std::size_t count = 0;
  /// How many buffers there are, if they are compared.
  std::optional<std::size_t> buffers{};
  /// The root of a collective or the other end of a message, and else -1.
  int peer = -1;
  std::optional<Arithmetic> arithmetic{};
  /// The offset of the first buffer that lies in an NCCL symmetric window.
  std::optional<std::size_t> arena_offset{};
  /// A hash of all the above, and of each buffer's own type and count.
  std::uint64_t digest = 0;
  /// See `of_unequal`. The digest then leaves the counts out, so each pair of ranks must compare them.
  bool counts_unknown = false;
  /// The routes that a `Kind::send_recv` uses, each once.
  std::vector<Route> routes{};
};

}  // namespace gradsync::detail
