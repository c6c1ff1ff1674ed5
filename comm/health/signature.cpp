#include "comm/health/signature.hpp"

#include <fmt/core.h>

#include <bit>

#include "comm/base/hash.hpp"

namespace gradsync::detail {

Signature Signature::of(const Operation& operation) {
  Signature signature = of(name_of(operation.kind));
  signature.kind = operation.kind;
  // What a barrier is for stands in its place. Each rank brings other buffers to a norm and a token.
  if (operation.kind == Kind::barrier) return of(operation.label.what);
  if (operation.kind == Kind::norm || operation.kind == Kind::token) return signature;

  const std::vector<Buffer>& buffers = operation.inputs.empty() ? operation.outputs : operation.inputs;
  const Arithmetic& arithmetic = operation.arithmetic;
  signature.dtype = buffers.empty() ? operation.dtype : buffers[0].dtype;
  signature.count = total_count(buffers);
  signature.buffers = buffers.size();
  signature.peer = operation.peer;
  signature.arithmetic = arithmetic;
  signature.digest =
      mix(signature.digest, operation.peer, arithmetic.op, std::bit_cast<std::uint64_t>(arithmetic.scale),
          arithmetic.deterministic, arithmetic.wire.value_or(signature.dtype));
  for (const Buffer& buffer : buffers) signature.digest = mix(signature.digest, buffer.dtype, buffer.count);
  return signature;
}

Signature Signature::of(const char* what) { return {.what = what, .digest = hash_text(what)}; }

std::string Signature::text() const {
  std::string text = what;
  if (kind == Kind::barrier || kind == Kind::norm || kind == Kind::token || is_local(kind)) return text;
  if (kind == Kind::allreduce || kind == Kind::reduce_scatter || kind == Kind::reduce_shards) {
    text += fmt::format(" ({}{}{})", arithmetic.deterministic ? "deterministic " : "", name_of(arithmetic.op),
                        arithmetic.scale == 1 ? "" : fmt::format(" scaled by {}", arithmetic.scale));
  }
  text += fmt::format(" of {} {} elements", count, name_of(dtype));
  if (arithmetic.wire) text += fmt::format(" sent as {}", name_of(*arithmetic.wire));
  if (buffers > 1) text += fmt::format(" in {} buffers", buffers);
  if (arena_offset) text += fmt::format(" at byte {} of a Reducer's arena", *arena_offset);
  if (kind == Kind::send) text += fmt::format(" to rank {}", peer);
  if (kind == Kind::recv || kind == Kind::broadcast) text += fmt::format(" from rank {}", peer);
  return text;
}

}  // namespace gradsync::detail
