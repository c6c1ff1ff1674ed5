#include "comm/host/shm/shared_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <limits>

namespace gradsync::detail::host {
namespace {

std::size_t available_memory_bytes() {
  std::ifstream file("/proc/meminfo");
  for (std::string word; file >> word;) {
    if (std::size_t kib = 0; word == "MemAvailable:" && file >> kib) return kib << 10;
  }
  return std::numeric_limits<std::size_t>::max();
}

}  // namespace

SharedFile::~SharedFile() {
  unlink();
  if (descriptor_ >= 0) close(descriptor_);
}

int SharedFile::create() {
  descriptor_ = route_ == Route::descriptor
                    ? memfd_create(name_.c_str(), MFD_CLOEXEC)
                    : shm_open(("/" + name_).c_str(), O_RDWR | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR);
  return descriptor_ >= 0 && fchmod(descriptor_, S_IRUSR | S_IWUSR) == 0 ? 0 : errno;
}

std::uint64_t SharedFile::address() const {
  return (static_cast<std::uint64_t>(getpid()) << 32) | static_cast<std::uint32_t>(descriptor_);
}

bool SharedFile::is_this_memfd(const std::string& link) const {
  std::error_code unreadable;
  return std::filesystem::read_symlink(link, unreadable).string() == fmt::format("/memfd:{} (deleted)", name_);
}

int SharedFile::open(std::uint64_t address) {
  if (route_ == Route::name) {
    descriptor_ = shm_open(("/" + name_).c_str(), O_RDWR, 0);
    return descriptor_ >= 0 ? 0 : errno;
  }
  // In another PID namespace this is an unrelated file, which must not even be opened.
  const std::string link = fmt::format("/proc/{}/fd/{}", address >> 32, static_cast<std::uint32_t>(address));
  if (!is_this_memfd(link)) return ENOENT;
  descriptor_ = ::open(link.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor_ < 0) return errno;
  return is_this_memfd(fmt::format("/proc/self/fd/{}", descriptor_)) ? 0 : ENOENT;
}

void SharedFile::unlink() const {
  if (route_ == Route::name) shm_unlink(("/" + name_).c_str());
}

int SharedFile::check_room(std::size_t size_bytes, std::size_t ranks) const {
  // Going past these two limits would kill the process, by SIGXFSZ or for want of memory.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_bytes > limit.rlim_cur) return EFBIG;
  if (size_bytes > available_memory_bytes() / 4 * 3) return ENOMEM;
  // Open MPI has a file of this size in /dev/shm for each rank. It reserves no pages, and dies of SIGBUS without them.
  constexpr std::size_t kMpiSegmentBytes = std::size_t{4} << 20;
  struct statvfs folder{};
  const bool limited = route_ == Route::name && fstatvfs(descriptor_, &folder) == 0 && folder.f_blocks > 0;
  return limited && size_bytes + (ranks * kMpiSegmentBytes) > folder.f_bavail * folder.f_frsize ? ENOSPC : 0;
}

int SharedFile::reserve(std::size_t offset, std::size_t size_bytes) const {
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

}  // namespace gradsync::detail::host
