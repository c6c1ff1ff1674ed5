#include "tests/sim/real_nccl/allocations.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "tests/sim/state.hpp"

namespace gradsync::sim::simulated_host {
namespace {

constexpr int kUnbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

thread_local bool for_the_caller = false;
std::array<std::atomic<std::uint64_t>, kDevices> buffers;

}  // namespace

/// Adds an allocation to `nccl_device_bytes` for the lifetime of this object.
class Charge {
 public:
  Charge(std::size_t size_bytes, Memory kind)
      : size_bytes_(kind == Memory::device && !for_the_caller ? static_cast<std::int64_t>(size_bytes) : 0) {
    count(device_, &Counts::nccl_device_bytes, size_bytes_);
  }
  ~Charge() { count(device_, &Counts::nccl_device_bytes, -size_bytes_); }
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

 private:
  int device_ = current_device();
  std::int64_t size_bytes_;
};

namespace {

struct Entry {
  Entry(const Mapping& mapped, std::size_t charged_bytes) : mapping(mapped), charge(charged_bytes, mapped.kind) {}

  Mapping mapping;
  Charge charge;
};

std::mutex mappings_mutex;

std::map<const void*, Entry>& mappings() {
  static auto* const all = new std::map<const void*, Entry>;
  return *all;
}

void add_mapping(const Mapping& mapping) {
  const std::lock_guard lock(mappings_mutex);
  mappings().try_emplace(mapping.start, mapping, mapping.physical == nullptr ? mapping.size_bytes : 0);
}

void count_buffer() {
  if (!for_the_caller) ++buffers.at(static_cast<std::size_t>(current_device()));
}

}  // namespace

struct Physical {
  int file;
  Memory kind;
  Charge charge;
  std::atomic<int> references = 1;
};

ForTheCaller::ForTheCaller() { for_the_caller = true; }
ForTheCaller::~ForTheCaller() { for_the_caller = false; }

std::uint64_t buffers_made(int device) { return buffers.at(static_cast<std::size_t>(device)); }

std::optional<Mapping> find_mapping(const void* data) {
  const std::lock_guard lock(mappings_mutex);
  if (const auto next = mappings().upper_bound(data); next != mappings().begin()) {
    const Mapping& mapping = std::prev(next)->second.mapping;
    if (holds({mapping.start, mapping.size_bytes}, data)) return mapping;
  }
  const std::optional<Block> block = block_of(data);
  if (!block) return std::nullopt;
  return Mapping{block->start, block->size_bytes, block->device, block->kind};
}

bool allocate_zeroed(void** data, std::size_t size_bytes, Memory kind, bool from_pool) {
  *data = nullptr;
  if (size_bytes == 0) return true;
  void* const start = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, kUnbacked, -1, 0);
  if (start == MAP_FAILED) return false;
  add_mapping({static_cast<std::byte*>(start), size_bytes, current_device(), kind});
  if (!from_pool) count_buffer();
  *data = start;
  return true;
}

bool free_allocation(void* data) {
  if (data == nullptr) return true;
  const std::lock_guard lock(mappings_mutex);
  const auto node = mappings().extract(data);
  return node && munmap(data, node.mapped().mapping.size_bytes) == 0;
}

Physical* create_physical(std::size_t size_bytes, Memory kind) {
  const int file = memfd_create("simulated device memory", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, static_cast<off_t>(size_bytes)) != 0) misuse("cannot make a file in memory");
  count_buffer();
  return new Physical{file, kind, {size_bytes, kind}};
}

Physical* import_physical(int file) {
  count_buffer();
  return new Physical{fcntl(file, F_DUPFD_CLOEXEC, 0), Memory::device, {0, Memory::device}};
}

int export_physical(const Physical* physical) { return fcntl(physical->file, F_DUPFD_CLOEXEC, 0); }

void retain(Physical* physical) { ++physical->references; }

void release_physical(Physical* physical) {
  if (--physical->references > 0) return;
  close(physical->file);
  delete physical;
}

void* reserve_addresses(std::size_t size_bytes, std::size_t alignment) {
  auto* const wider = static_cast<std::byte*>(mmap(nullptr, size_bytes + alignment, PROT_NONE, kUnbacked, -1, 0));
  if (wider == MAP_FAILED) return nullptr;
  const std::size_t skipped = alignment - (reinterpret_cast<std::uintptr_t>(wider) % alignment);
  munmap(wider, skipped);
  if (skipped < alignment) munmap(wider + skipped + size_bytes, alignment - skipped);
  return wider + skipped;
}

bool map_physical(void* start, std::size_t size_bytes, std::size_t offset, Physical* physical) {
  if (mmap(start, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical->file,
           static_cast<off_t>(offset)) == MAP_FAILED) {
    return false;
  }
  retain(physical);
  add_mapping({static_cast<std::byte*>(start), size_bytes, current_device(), physical->kind, physical});
  return true;
}

void unmap_physical(void* start, std::size_t size_bytes) {
  const std::lock_guard lock(mappings_mutex);
  const auto first = mappings().lower_bound(start);
  const auto last = mappings().lower_bound(static_cast<std::byte*>(start) + size_bytes);
  for (auto entry = first; entry != last; ++entry) release_physical(entry->second.mapping.physical);
  mappings().erase(first, last);
  // The addresses stay reserved.
  if (mmap(start, size_bytes, PROT_NONE, kUnbacked | MAP_FIXED, -1, 0) == MAP_FAILED) misuse("cannot unmap memory");
}

}  // namespace gradsync::sim::simulated_host
