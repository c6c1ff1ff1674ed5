#pragma once

#include <string_view>

#include <gradsync/stream.hpp>

namespace gradsync::detail {

/// Throws `UsageError`, starting with `call`, if a CUDA buffer's pointer really belongs to another device or to
/// ordinary host memory. The buffer's device must exist.
void check_address(std::string_view call, const Buffer& buffer);

/// Returns how many GPUs this process can use, which is 0 without a driver.
int count_gpus();

/// Returns this thread's current CUDA device, or the host if the thread has no CUDA context.
Device chosen_device();

/// Returns whether `stream` is being captured into a CUDA graph, which is always false for the host.
bool is_captured(Device device, Stream stream);

}  // namespace gradsync::detail
