#include "comm/mpi/shared_memory.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <random>
#include <string>

namespace gradsync::detail::mpi {
namespace {

/// An open shared-memory file. Every rank unlinks it, so it goes even if its creator has died.
class File {
 public:
  explicit File(std::string name) : name_(std::move(name)) {}
  ~File() {
    if (descriptor_ < 0) return;
    unlink();
    close(descriptor_);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  // These return 0 or an errno.
  int open_or_create(std::size_t size_bytes) {
    descriptor_ = shm_open(name_.c_str(), O_RDWR | O_CREAT, S_IRUSR | S_IWUSR);
    return descriptor_ >= 0 && ftruncate(descriptor_, static_cast<off_t>(size_bytes)) == 0 ? 0 : errno;
  }
  /// Without this, a full /dev/shm would show up later as SIGBUS.
  [[nodiscard]] int reserve(std::size_t offset, std::size_t size_bytes) const {
    // In pieces, because a signal makes the kernel undo the whole of an unfinished call.
    constexpr std::size_t kPieceBytes = std::size_t{4} << 20;
    for (std::size_t done = 0; done < size_bytes;) {
      const std::size_t piece = std::min(kPieceBytes, size_bytes - done);
      const int status = posix_fallocate(descriptor_, static_cast<off_t>(offset + done), static_cast<off_t>(piece));
      if (status != 0 && status != EINTR) return status;
      if (status == 0) done += piece;
    }
    return 0;
  }

  void unlink() const { shm_unlink(name_.c_str()); }
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  std::string name_;
  int descriptor_ = -1;
};

constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// Whole pages. A sum reads the same place in every part, and addresses that lie a large power of two apart compete for
/// one line of the first cache: on an AMD EPYC, parts of exactly 256 MiB are summed at less than half the speed.
std::size_t spaced(std::size_t part_bytes) {
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  part_bytes = round_up(part_bytes, page_bytes);
  return part_bytes % kHugePageBytes == 0 ? part_bytes + page_bytes : part_bytes;
}

/// Maps the file at an address that suits huge pages. Null if that fails.
std::byte* map_aligned(const File& file, std::size_t size_bytes) {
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

/// Most systems give /dev/shm small pages only, but Linux 6.1 and later join them on request. A refusal costs only
/// speed.
void ask_for_huge_pages(std::byte* data, std::size_t size_bytes) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack
  if (size_bytes >= kHugePageBytes) madvise(data, size_bytes, kCollapse);
}

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::map(Transport& transport, std::size_t part_bytes, const Wait& wait,
                                                std::error_code& error) {
  const auto all_succeeded = [&](int status) {
    error.assign(static_cast<int>(transport.agree_on_max(static_cast<std::uint64_t>(status), wait)),
                 std::generic_category());
    return !error;
  };
  const Hosts& hosts = transport.hosts();
  std::random_device random;
  std::shared_ptr<SharedMemory> memory(new SharedMemory);
  // Agreeing on the name also makes sure that all ranks are here, so the name exists only for a moment.
  memory->id_ = transport.agree_on_max(transport.rank() == 0 ? (std::uint64_t{random()} << 32) | random() : 0, wait);
  memory->part_bytes_ = spaced(part_bytes);
  memory->parts_ = hosts.here().size();
  const std::size_t size_bytes = memory->parts_ * memory->part_bytes_;

  File file(fmt::format("/gradsync-{:016x}-{}", memory->id_, hosts.host));
  if (!all_succeeded(file.open_or_create(size_bytes))) return nullptr;
  file.unlink();

  // Each rank reserves its own part, which puts the pages on its own NUMA node.
  int status = file.reserve(hosts.member * memory->part_bytes_, memory->part_bytes_);
  if (status == 0) {
    memory->base_ = map_aligned(file, size_bytes);
    status = memory->base_ == nullptr ? errno : 0;
    if (status == 0) ask_for_huge_pages(memory->part(hosts.member), memory->part_bytes_);
  }
  if (!all_succeeded(status)) return nullptr;

  // Ranks that MPI puts on one host may still see different /dev/shm folders, as containers do. Each would then have
  // made a file of its own, and would silently reduce nothing. So each leaves a mark, and looks for the others'.
  *memory->part(hosts.member) = std::byte{1};
  all_succeeded(0);
  for (std::size_t member = 0; member < memory->parts_; ++member) {
    if (*memory->part(member) != std::byte{1}) status = EXDEV;
  }
  if (!all_succeeded(status)) return nullptr;
  *memory->part(hosts.member) = std::byte{0};
  all_succeeded(0);
  return memory;
}

SharedMemory::~SharedMemory() {
  if (base_ != nullptr) munmap(base_, parts_ * part_bytes_);
}

void SharedAllocations::add(const std::shared_ptr<SharedMemory>& memory) {
  const std::lock_guard lock(mutex_);
  std::erase_if(allocations_, [](const auto& known) { return known.expired(); });
  allocations_.push_back(memory);
}

std::shared_ptr<SharedMemory> SharedAllocations::find(const Buffer& buffer, std::size_t member) {
  const std::lock_guard lock(mutex_);
  for (const auto& known : allocations_) {
    auto memory = known.lock();
    if (!memory) continue;
    const auto offset =
        reinterpret_cast<std::uintptr_t>(buffer.data) - reinterpret_cast<std::uintptr_t>(memory->part(member));
    if (offset <= memory->part_bytes() && size_bytes(buffer) <= memory->part_bytes() - offset) return memory;
  }
  return nullptr;
}

}  // namespace gradsync::detail::mpi
