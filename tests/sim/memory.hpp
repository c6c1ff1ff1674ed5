// Device and pinned memory: heap blocks that start out poisoned, in a register that pointers are checked against.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace gradsync::sim {

enum class Memory : std::uint8_t { device, pinned };

struct Block {
  std::byte* start;
  std::size_t size_bytes;
  int device;
  Memory kind;
};

/// On the current device. Every floating-point type reads the fresh contents as NaN. Null if there is no room.
void* allocate(std::size_t size_bytes, Memory kind);
/// cudaFree `waits` for the block's device first, and ncclMemFree does not.
void release(void* data, bool waits = true);

// The same for memory that somebody else maps and unmaps.
void adopt(void* data, std::size_t size_bytes, Memory kind);
void disown(void* data);

inline bool holds(std::span<const std::byte> range, const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(range.data()) < range.size();
}

/// The block that holds `data`, if any.
std::optional<Block> block_of(const void* data);
/// The device whose block holds `data`, if any. It is a misuse for the range to run past the end of that block.
std::optional<int> owner_of(const void* data, std::size_t size_bytes);
/// It is a misuse for a device not to reach the range.
void require_registered(const void* data, std::size_t size_bytes);

}  // namespace gradsync::sim
