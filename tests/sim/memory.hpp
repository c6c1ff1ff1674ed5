// Device and pinned memory: heap blocks that start out poisoned, in a register that pointers are checked against.
#pragma once

#include <cstddef>

namespace gradsync::sim {

/// On the current device. Every floating-point type reads the fresh contents as NaN. Null if there is no room.
void* allocate(std::size_t size_bytes);
/// Waits for the block's device first, as CUDA does.
void release(void* data);

/// Whether a device can reach `data`. It is a misuse for the range to run past the end of its block.
bool is_registered(const void* data, std::size_t size_bytes);
/// It is a misuse for a device not to reach the range.
void require_registered(const void* data, std::size_t size_bytes);

}  // namespace gradsync::sim
