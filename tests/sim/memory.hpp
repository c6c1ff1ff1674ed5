// Device and pinned memory: heap blocks that start out poisoned, in a register that pointers are checked against.
#pragma once

#include <cstddef>
#include <optional>

namespace gradsync::sim {

/// On the current device. Every floating-point type reads the fresh contents as NaN. Null if there is no room.
void* allocate(std::size_t size_bytes);
/// cudaFree `waits` for the block's device first, and ncclMemFree does not.
void release(void* data, bool waits = true);

/// The device whose block holds `data`, if any. It is a misuse for the range to run past the end of that block.
std::optional<int> owner_of(const void* data, std::size_t size_bytes);
/// It is a misuse for a device not to reach the range.
void require_registered(const void* data, std::size_t size_bytes);

}  // namespace gradsync::sim
