#include "comm/health/signature.hpp"

#include <fmt/core.h>

#include <bit>

#include "comm/base/hash.hpp"

namespace gradsync::detail {

Signature Signature::of(const char* what, Kind kind) { return {.what = what, .kind = kind, .digest = hash_text(what)}; }

Signature Signature::of(const char* what, Kind kind, std::span<const Buffer> buffers, int peer,
                        const std::optional<Arithmetic>& arithmetic) {
  const DType dtype = buffers.empty() ? DType::u8 : buffers[0].dtype;
  std::uint64_t digest = mix(hash_text(what), peer);
  if (arithmetic) {
    digest = mix(digest, arithmetic->op, std::bit_cast<std::uint64_t>(arithmetic->scale), arithmetic->deterministic,
                 arithmetic->wire.value_or(dtype));
  }
  for (const Buffer& buffer : buffers) digest = mix(digest, buffer.dtype, buffer.count);
  return {what, kind, dtype, total_count(buffers), buffers.size(), peer, arithmetic, std::nullopt, digest};
}

std::string Signature::text() const {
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

}  // namespace gradsync::detail
