// What CUDA says about a caller's pointers and streams.
#pragma once

#include <string_view>

#include <gradsync/stream.hpp>

namespace gradsync::detail {

/// Rejects a buffer that says it is on a CUDA device, which must exist, while its pointer is another device's or is
/// ordinary host memory. `call` begins the message.
void check_address(std::string_view call, const Buffer& buffer);

/// The CUDA device that this thread has chosen, or else the host.
Device chosen_device();

/// Whether `stream` is being captured into a CUDA graph. Never on the host.
bool is_captured(Device device, Stream stream);

}  // namespace gradsync::detail
