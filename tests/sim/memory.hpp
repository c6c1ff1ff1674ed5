// Models device and pinned memory as heap blocks that start out filled with NaN. A registry of the blocks lets kernels
// and NCCL calls check their pointers. The host can access these blocks, so the fault that real device memory would
// raise is not modelled.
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

/// Allocates on the current device, or returns null. Every floating-point type reads the new contents as NaN.
void* allocate(std::size_t size_bytes, Memory kind);
/// Frees a block. If `waits`, it first synchronises the block's device, as cudaFree does and ncclMemFree does not.
void release(void* data, bool waits = true);

// These add memory to the registry and remove it, where the caller maps and unmaps that memory itself.
void adopt(void* data, std::size_t size_bytes, Memory kind);
void disown(void* data);

inline bool holds(std::span<const std::byte> range, const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(range.data()) < range.size();
}

/// The block that holds `data`, if any.
std::optional<Block> block_of(const void* data);
/// Returns the device whose block contains `data`, if any. Ends the process if the range runs past the end of that
/// block.
std::optional<int> owner_of(const void* data, std::size_t size_bytes);
/// Ends the process unless the range is in device or pinned memory.
void require_registered(const void* data, std::size_t size_bytes);

}  // namespace gradsync::sim
