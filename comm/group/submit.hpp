// From a caller's buffers to a backend's operation.
#pragma once

#include <memory>
#include <optional>

#include "comm/group/backend.hpp"

namespace gradsync::detail {

/// Rejects buffers that the backend cannot work on. `call` begins the message, and is the kind's name by default.
Operation make_operation(const Backend& backend, Kind kind, BufferList inputs, BufferList outputs,
                         const char* call = nullptr);

/// Submits `operation` after the work of `stream`, or of the current stream.
Work issue(const std::shared_ptr<Backend>& backend, Operation operation, const std::optional<Stream>& stream);

}  // namespace gradsync::detail
