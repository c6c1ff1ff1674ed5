// Copies between the host and a device for code that belongs to no group, and so works after one has failed.
#pragma once

#include <gradsync/stream.hpp>

#include "comm/base/deadline.hpp"

namespace gradsync::detail {

/// Either address may be on the host or on `device`. With a GPU, the copy is put on its current stream.
void copy_bytes(void* to, const void* from, std::size_t size_bytes, Device device);

/// Waits for the device's current stream. Throws `std::runtime_error` if that fails or takes longer than `timeout`.
void wait_for_current_stream(Device device, Timeout timeout);
/// Does the same for all of its streams.
void wait_for_device(Device device, Timeout timeout);

}  // namespace gradsync::detail
