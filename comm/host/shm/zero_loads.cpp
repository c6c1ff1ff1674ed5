#include "comm/host/shm/zero_loads.hpp"

#include <cstring>

#include "comm/device/host/memory.hpp"

namespace gradsync::detail::host {
namespace {

constexpr std::size_t kSmallestZeroRange = 2048;
constexpr std::size_t kMostZeroRanges = 1024;
constexpr std::size_t kZeroElements = std::size_t{1} << 17;

std::optional<Slice> position_in(std::span<const Buffer> buffers, const Segment& segment) {
  std::size_t start = 0;
  for (const Buffer& buffer : buffers) {
    const std::size_t offset =
        (reinterpret_cast<std::uintptr_t>(segment.to) - reinterpret_cast<std::uintptr_t>(buffer.data)) /
        size_of(buffer.dtype);
    if (offset < buffer.count && segment.count <= buffer.count - offset) return Slice{start + offset, segment.count};
    start += buffer.count;
  }
  return std::nullopt;
}

}  // namespace

ZeroLoads::ZeroLoads(ShmGroup* shm, std::size_t staging_bytes)
    : shm_(shm),
      capacity_(shm == nullptr ? 0 : std::min(kMostZeroRanges, staging_bytes / sizeof(Slice))),
      zeros_(host::allocate(kZeroElements * sizeof(double))),
      remaining_(shm == nullptr ? 0 : shm->size()) {
  own_.reserve(capacity_);
}

void ZeroLoads::load(std::span<const Segment> loads, std::span<const Buffer> buffers, DType dtype) {
  own_.clear();
  for (const Segment& segment : loads) {
    const bool wanted = segment.from == nullptr && segment.count >= kSmallestZeroRange && own_.size() < capacity_;
    if (const auto range = wanted ? position_in(buffers, segment) : std::nullopt) {
      own_.push_back(*range);
    } else {
      copy_segments({&segment, 1}, dtype);
    }
  }
  std::ranges::sort(own_, {}, &Slice::begin);
}

void ZeroLoads::fill(std::span<const Buffer> buffers) {
  Concatenation data(buffers);
  for (const Slice& range : own_) {
    data.for_each(range.begin, range.count,
                  [](const Buffer& piece, std::size_t) { std::memset(piece.data, 0, size_bytes(piece)); });
  }
}

void ZeroLoads::exchange(const Wait& wait) {
  bool any = false;
  for (std::size_t local_rank = 0; local_rank < remaining_.size(); ++local_rank) {
    remaining_[local_rank] = {reinterpret_cast<const Slice*>(shm_->staging_area(local_rank)),
                              shm_->last_header(local_rank).zero_ranges};
    any = any || !remaining_[local_rank].empty();
  }
  if (!any) return;
  std::ranges::copy(own_, reinterpret_cast<Slice*>(shm_->staging_area(shm_->self())));
  shm_->barrier(wait);
}

std::size_t ZeroLoads::advance(std::size_t begin, std::size_t most) {
  position_ = begin;
  for (std::span<const Slice>& zero_ranges : remaining_) {
    while (!zero_ranges.empty() && zero_ranges.front().begin + zero_ranges.front().count <= begin)
      zero_ranges = zero_ranges.subspan(1);
    if (zero_ranges.empty()) continue;
    const Slice& range = zero_ranges.front();
    most = std::min(
        most, range.begin > begin ? range.begin - begin : std::min(range.begin + range.count - begin, kZeroElements));
  }
  return most;
}

}  // namespace gradsync::detail::host
