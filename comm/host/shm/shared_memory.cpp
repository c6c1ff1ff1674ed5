#include "comm/host/shm/shared_memory.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "comm/host/shm/shared_file.hpp"

namespace gradsync::detail::host {
namespace {

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// Rounds up to whole pages, but avoids multiples of 2 MiB. A sum reads the same place in every part, and addresses
/// that lie a large power of two apart compete for one set of the L1 cache: on an AMD EPYC, parts of exactly 256 MiB
/// are summed at less than half the speed.
std::size_t padded_part_bytes(std::size_t part_bytes) {
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  part_bytes = round_up(part_bytes, page_bytes);
  return part_bytes % kHugePageBytes == 0 ? part_bytes + page_bytes : part_bytes;
}

/// Maps the file at an address that suits huge pages. Null if that fails.
std::byte* map_aligned(const SharedFile& file, std::size_t size_bytes) {
  const std::size_t room_bytes = size_bytes + kHugePageBytes;
  void* room = mmap(nullptr, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return nullptr;
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(room) % kHugePageBytes;
  std::byte* base = static_cast<std::byte*>(room) + before;
  if (mmap(base, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.descriptor(), 0) == MAP_FAILED) {
    munmap(room, room_bytes);
    return nullptr;
  }
  if (before > 0) munmap(room, before);
  munmap(base + size_bytes, kHugePageBytes - before);
  return base;
}

/// Most systems give /dev/shm small pages only, but Linux 6.1 and later merge them into huge pages on request. If that
/// fails, only speed is lost.
void ask_for_huge_pages(std::byte* data, std::size_t size_bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
  if (size_bytes >= kHugePageBytes) madvise(data, size_bytes, kCollapse);
}

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::map(Transport& transport, std::size_t part_bytes, Use use, const Wait& wait,
                                                std::error_code& error) {
  const auto all_succeeded = [&](int status) {
    error.assign(static_cast<int>(transport.agree_on_max(static_cast<std::uint64_t>(status), wait)),
                 std::generic_category());
    return !error;
  };
  const Hosts& hosts = transport.hosts();
  std::random_device random;
  std::shared_ptr<SharedMemory> memory(new SharedMemory);
  // Agreeing on the name also makes sure that all ranks are here, so a name exists only for a moment.
  memory->id_ = transport.agree_on_max(transport.rank() == 0 ? (std::uint64_t{random()} << 32) | random() : 0, wait);
  memory->part_bytes_ = padded_part_bytes(part_bytes);
  memory->parts_ = hosts.local_ranks().size();
  const std::size_t size_bytes = memory->parts_ * memory->part_bytes_;

  std::unique_ptr<SharedFile> file;
  for (const auto route : {SharedFile::Route::descriptor, SharedFile::Route::name}) {
    file = std::make_unique<SharedFile>(route, fmt::format("gradsync-{:016x}-{}", memory->id_, hosts.host));
    int status = hosts.local_rank == 0 ? file->create() : 0;
    const std::uint64_t address = transport.broadcast_on_host(file->address(), wait);
    if (hosts.local_rank != 0) status = file->open(address);
    if (all_succeeded(status)) break;
  }
  if (error) return nullptr;
  file->unlink();
  if (!all_succeeded(file->check_room(size_bytes, memory->parts_))) return nullptr;

  // Each rank reserves its own part, which puts the pages on its own NUMA node.
  int status = ftruncate(file->descriptor(), static_cast<off_t>(size_bytes)) == 0 ? 0 : errno;
  if (status == 0) status = file->reserve(hosts.local_rank * memory->part_bytes_, memory->part_bytes_);
  if (status == 0) {
    memory->base_ = map_aligned(*file, size_bytes);
    status = memory->base_ == nullptr ? errno : 0;
  }
  if (status == 0) {
    const std::span own(memory->part(hosts.local_rank), memory->part_bytes_);
    ask_for_huge_pages(own.data(), own.size());
    memory->fork_guard_.emplace(std::span(memory->base_, size_bytes), own.first(use == Use::caller ? own.size() : 0));
  }
  if (!all_succeeded(status)) return nullptr;
  return memory;
}

void SharedMemory::move_part(std::size_t local_rank, std::span<std::byte> pages) {
  pages = {pages.data(), round_up(pages.size(), static_cast<std::size_t>(sysconf(_SC_PAGESIZE)))};
  // An old size of 0 maps the same pages again. UCX's replacement for mremap ignores the last argument.
  if (syscall(SYS_mremap, part(local_rank), 0, pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED, pages.data()) == -1)
    throw std::system_error(errno, std::generic_category(), "mremap");
  fork_guard_.emplace(std::span(base_, parts_ * part_bytes_), std::span<std::byte>());
  moved_guard_.emplace(pages, pages);
  moved_ = pages;
  moved_rank_ = local_rank;
}

void SharedMemory::give_back_address() noexcept {
  // Going on with pages that an evicted rank can write to would be silently wrong.
  if (mmap(moved_.data(), moved_.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
      MAP_FAILED)
    std::abort();
  moved_guard_.reset();
}

SharedMemory::~SharedMemory() {
  fork_guard_.reset();
  if (base_ != nullptr) munmap(base_, parts_ * part_bytes_);
}

void SharedAllocations::add(const std::shared_ptr<SharedMemory>& memory, std::size_t local_rank) {
  const auto start = reinterpret_cast<std::uintptr_t>(memory->part(local_rank));
  const std::lock_guard lock(mutex_);
  // Released allocations that began within this one would hide it from `find`.
  allocations_.erase(allocations_.lower_bound(start), allocations_.lower_bound(start + memory->part_bytes()));
  allocations_.emplace(start, memory);
  if (allocations_.size() < 2 * size_after_sweep_) return;
  std::erase_if(allocations_, [](const auto& known) { return known.second.expired(); });
  size_after_sweep_ = allocations_.size();
}

std::shared_ptr<SharedMemory> SharedAllocations::find(const Buffer& buffer) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.data);
  const std::lock_guard lock(mutex_);
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  const auto& [start, known] = *std::prev(after);
  auto memory = known.lock();
  const std::size_t offset = address - start;
  if (!memory || offset > memory->part_bytes() || size_bytes(buffer) > memory->part_bytes() - offset) return nullptr;
  return memory;
}

}  // namespace gradsync::detail::host
