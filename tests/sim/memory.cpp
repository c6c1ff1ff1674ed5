#include "tests/sim/memory.hpp"

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/sim/scheduler.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim {
namespace {

constexpr std::size_t kAlignmentBytes = 256;
constexpr std::size_t kLargestBytes = std::size_t{80} << 30;
constexpr int kPoison = 0xFF;

std::mutex mutex;

std::map<const void*, Block>& blocks() {
  static auto* const all = new std::map<const void*, Block>;
  return *all;
}

}  // namespace

void adopt(void* data, std::size_t size_bytes, Memory kind) {
  std::memset(data, kPoison, size_bytes);
  count(current_device(), &Counts::allocations);
  count(current_device(), &Counts::live_allocations);
  if (kind == Memory::device) count(current_device(), &Counts::device_bytes, static_cast<std::int64_t>(size_bytes));
  const std::lock_guard lock(mutex);
  blocks()[data] = {static_cast<std::byte*>(data), size_bytes, current_device(), kind};
}

void disown(void* data) {
  std::unique_lock lock(mutex);
  const auto node = blocks().extract(data);
  lock.unlock();
  if (!node) misuse("memory was freed that is not allocated");
  const auto [start, size_bytes, device, kind] = node.mapped();
  count(device, &Counts::live_allocations, -1);
  if (kind == Memory::device) count(device, &Counts::device_bytes, -static_cast<std::int64_t>(size_bytes));
}

void* allocate(std::size_t size_bytes, Memory kind) {
  void* data = nullptr;
  if (size_bytes > kLargestBytes || posix_memalign(&data, kAlignmentBytes, size_bytes) != 0) return nullptr;
  adopt(data, size_bytes, kind);
  return data;
}

void release(void* data, bool waits) {
  if (data == nullptr) return;
  if (const auto device = owner_of(data, 0); device && waits) synchronize_device(*device);
  disown(data);
  std::free(data);
}

std::optional<Block> block_of(const void* data) {
  const std::lock_guard lock(mutex);
  const auto next = blocks().upper_bound(data);
  if (next == blocks().begin()) return std::nullopt;
  const Block& block = std::prev(next)->second;
  return holds({block.start, block.size_bytes}, data) ? std::optional(block) : std::nullopt;
}

std::optional<int> owner_of(const void* data, std::size_t size_bytes) {
  const std::optional<Block> block = block_of(data);
  if (!block) return std::nullopt;
  const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(data) - block->start);
  if (size_bytes > block->size_bytes - offset) misuse("an access runs past the end of its allocation");
  return block->device;
}

void require_registered(const void* data, std::size_t size_bytes) {
  if (size_bytes > 0 && !owner_of(data, size_bytes)) misuse("the device was given memory that it cannot reach");
}

}  // namespace gradsync::sim
