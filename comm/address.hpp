#pragma once

#include <string_view>

#include <gradsync/buffer.hpp>

namespace gradsync::detail {

/// Refuses a buffer that says it is on a CUDA device, which must exist, while its pointer is another device's or is
/// ordinary host memory. `call` begins the message.
void check_address(std::string_view call, const Buffer& buffer);

}  // namespace gradsync::detail
