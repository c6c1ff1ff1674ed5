#include "comm/host/shm/zero_loads.hpp"

#include <cstring>

#include "comm/device/host/memory.hpp"

namespace gradsync::detail::host {
namespace {

constexpr std::size_t kSmallestHole = 2048;
constexpr std::size_t kMostHoles = 1024;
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

ZeroLoads::ZeroLoads(HostTeam* team, std::size_t stage_bytes)
    : team_(team),
      capacity_(team == nullptr ? 0 : std::min(kMostHoles, stage_bytes / sizeof(Slice))),
      zeros_(host::allocate(kZeroElements * sizeof(double))),
      ahead_(team == nullptr ? 0 : team->size()) {
  own_.reserve(capacity_);
}

void ZeroLoads::load(std::span<const Segment> loads, std::span<const Buffer> buffers, DType dtype) {
  own_.clear();
  for (const Segment& segment : loads) {
    const bool wanted = segment.from == nullptr && segment.count >= kSmallestHole && own_.size() < capacity_;
    if (const auto hole = wanted ? position_in(buffers, segment) : std::nullopt) {
      own_.push_back(*hole);
    } else {
      copy_segments({&segment, 1}, dtype);
    }
  }
  std::ranges::sort(own_, {}, &Slice::begin);
}

void ZeroLoads::fill(std::span<const Buffer> buffers) {
  Concatenation data(buffers);
  for (const Slice& hole : own_) {
    data.for_each(hole.begin, hole.count,
                  [](const Buffer& piece, std::size_t) { std::memset(piece.data, 0, size_bytes(piece)); });
  }
}

void ZeroLoads::exchange(const Wait& wait) {
  bool any = false;
  for (std::size_t member = 0; member < ahead_.size(); ++member) {
    ahead_[member] = {reinterpret_cast<const Slice*>(team_->stage(member)), team_->last_intent(member).holes};
    any = any || !ahead_[member].empty();
  }
  if (!any) return;
  std::ranges::copy(own_, reinterpret_cast<Slice*>(team_->stage(team_->self())));
  team_->barrier(wait);
}

std::size_t ZeroLoads::advance(std::size_t begin, std::size_t most) {
  position_ = begin;
  for (std::span<const Slice>& holes : ahead_) {
    while (!holes.empty() && holes.front().begin + holes.front().count <= begin) holes = holes.subspan(1);
    if (holes.empty()) continue;
    const Slice& hole = holes.front();
    most = std::min(most,
                    hole.begin > begin ? hole.begin - begin : std::min(hole.begin + hole.count - begin, kZeroElements));
  }
  return most;
}

}  // namespace gradsync::detail::host
