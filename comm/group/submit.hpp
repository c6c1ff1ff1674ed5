// Validates the buffers and streams that a user passes, before they reach a backend.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/group/backend.hpp"

namespace gradsync::detail {

using Buffers = std::span<const Buffer>;

inline std::vector<Buffer> to_vector(Buffers buffers) { return {buffers.begin(), buffers.end()}; }

/// Rejects buffers that the backend cannot work on, and returns an operation on their device that still lacks its body.
/// `call` is its label, and begins the error's message.
Operation checked_operation(const Backend& backend, const char* call, Buffers read, Buffers written);

/// Whether `stream` is being captured into a CUDA graph. If it is and the backend cannot take part, `call` is rejected.
[[nodiscard]] bool captures(const Backend& backend, const char* call, Stream stream);
/// Rejects `call`, which blocks the host, if `stream` is being captured.
void forbid_capture(const Backend& backend, const char* call, Stream stream);

/// Submits `operation` to run after the work of `stream`, or of the current stream.
Work submit_after(const std::shared_ptr<Backend>& backend, Operation& operation, const std::optional<Stream>& stream);

}  // namespace gradsync::detail
