#include "tests/sim/fabric.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>

#include "tests/sim/state.hpp"

namespace gradsync::sim {

constexpr std::size_t kRingBytes = std::size_t{256} << 10;

struct alignas(64) Fabric::Header {
  std::atomic<int> joined;
  std::atomic<int> left;
};

struct Fabric::Ring {
  std::atomic<std::size_t> written;
  std::atomic<std::size_t> read;
  std::array<std::byte, kRingBytes> bytes;
};

Fabric::Fabric(std::uint64_t id, int rank, int size)
    : id_(id),
      rank_(rank),
      size_(size),
      path_(std::filesystem::temp_directory_path() / ("simulated-nccl-" + std::to_string(id))),
      size_bytes_(sizeof(Header) + (static_cast<std::size_t>(size) * static_cast<std::size_t>(size) * sizeof(Ring))) {
  const int file = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0 || ftruncate(file, static_cast<off_t>(size_bytes_)) != 0) misuse("cannot make a temporary file");
  void* base = mmap(nullptr, size_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (base == MAP_FAILED) misuse("cannot map a temporary file");
  close(file);
  header_ = static_cast<Header*>(base);
}

Fabric::~Fabric() {
  if (!all_joined()) unlink(path_.c_str());
  munmap(header_, size_bytes_);
}

void Fabric::join() {
  if (++header_->joined == size_) unlink(path_.c_str());
}

bool Fabric::all_joined() const { return header_->joined == size_; }
void Fabric::leave() { ++header_->left; }
bool Fabric::all_left() const { return header_->left == size_; }

Fabric::Ring& Fabric::ring(int from, int to) const { return reinterpret_cast<Ring*>(header_ + 1)[(from * size_) + to]; }

std::size_t Fabric::send(int peer, std::span<const std::byte> bytes) {
  Ring& wire = ring(rank_, peer);
  const std::size_t at = wire.written % kRingBytes;
  const std::size_t moved = std::min({bytes.size(), kRingBytes - at, kRingBytes - (wire.written - wire.read)});
  std::copy_n(bytes.begin(), moved, wire.bytes.begin() + at);
  wire.written += moved;
  return moved;
}

std::size_t Fabric::receive(int peer, std::span<std::byte> bytes) {
  Ring& wire = ring(peer, rank_);
  const std::size_t at = wire.read % kRingBytes;
  const std::size_t moved = std::min({bytes.size(), kRingBytes - at, wire.written - wire.read});
  std::copy_n(wire.bytes.begin() + at, moved, bytes.begin());
  wire.read += moved;
  return moved;
}

}  // namespace gradsync::sim
