#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/base/hash.hpp"
#include "comm/host/shm/shm_group.hpp"

namespace gradsync::detail::host {

/// Where an operation's buffers lie in shared allocations, which lets a rank reach the other members' directly.
class Placement {
 public:
  Placement(HostTeam* team, SharedAllocations& allocations) : team_(team), allocations_(allocations) {}

  /// Meets the team, and returns whether all members have passed the same parts of the same allocations.
  bool meet(std::uint64_t tag, std::span<const Buffer> buffers, const Wait& wait, std::size_t holes = 0) {
    return team_->meet({tag, locate(buffers), holes}, wait);
  }

  /// If they have: where `member` has what this rank has in `piece`, a part of buffer number `index`.
  [[nodiscard]] std::byte* twin(std::size_t index, const Buffer& piece, std::size_t member) const {
    const SharedMemory& home = *homes_[index];
    return home.part(member) + (bytes_of(piece) - home.part(team_->self()));
  }

  /// Lets go of the allocations.
  void forget() { homes_.clear(); }

 private:
  std::uint64_t locate(std::span<const Buffer> buffers) {
    homes_.clear();
    std::uint64_t placement = 0;
    for (const Buffer& buffer : buffers) {
      const auto& home = homes_.emplace_back(allocations_.find(buffer, team_->self()));
      if (buffer.count == 0) continue;
      if (!home) return 0;
      const auto offset = static_cast<std::uint64_t>(bytes_of(buffer) - home->part(team_->self()));
      placement = mix(placement, home->id(), offset, buffer.count);
    }
    return placement | 1U;
  }

  HostTeam* team_;
  SharedAllocations& allocations_;
  std::vector<std::shared_ptr<SharedMemory>> homes_;
};

}  // namespace gradsync::detail::host
