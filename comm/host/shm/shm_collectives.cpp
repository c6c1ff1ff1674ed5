#include "comm/host/shm/shm_collectives.hpp"

#include <cstring>

namespace gradsync::detail::host {

TeamCollectives::TeamCollectives(HostTeam& team, SharedAllocations& allocations, std::size_t stage_bytes)
    : team_(team), placement_(&team, allocations), half_bytes_(stage_bytes / 2), sources_(team.size()) {}

void TeamCollectives::run(const Round& round, std::optional<int> root, std::uint64_t tag, const Wait& wait) {
  const std::size_t self = team_.self();
  // An input that is a block of the output lies elsewhere on each rank, but the output does not.
  const bool in_output =
      round.read.number == 0 || (!root && round.read.number == 1 && round.read.first == round.written.at(self));
  const Blocks& offered = in_output ? round.written : round.read;
  const Buffer extent{offered.first, ((offered.number - 1) * offered.stride_bytes) + round.block_bytes(), DType::u8};
  const bool shared = placement_.meet(tag, {&extent, 1}, wait);
  if (shared && round.count > 0) {
    for (std::size_t member = 0; member < team_.size(); ++member) {
      const std::size_t block = (in_output ? member : self) % offered.number;
      sources_[member] = placement_.twin(0, {offered.at(block)}, member);
    }
    take(round, root, 0, round.block_bytes());
    team_.barrier(wait);
  } else {
    run_staged(round, root, wait);
  }
  placement_.forget();
}

void TeamCollectives::run_staged(const Round& round, std::optional<int> root, const Wait& wait) {
  const std::size_t self = team_.self();
  const std::size_t slots = std::max<std::size_t>(round.read.number, 1);
  const std::size_t slot_bytes = half_bytes_ / slots;
  for (std::size_t offset = 0; offset < round.block_bytes(); offset += slot_bytes) {
    const std::size_t size_bytes = std::min(slot_bytes, round.block_bytes() - offset);
    const std::size_t half = (offset / slot_bytes) % 2 * half_bytes_;
    for (std::size_t slot = 0; slot < round.read.number; ++slot) {
      if (slots > 1 && slot == self) continue;
      std::memcpy(team_.stage(self) + half + (slot * slot_bytes), round.read.at(slot) + offset, size_bytes);
    }
    team_.barrier(wait);
    for (std::size_t member = 0; member < team_.size(); ++member) {
      sources_[member] = team_.stage(member) + half + (self % slots * slot_bytes);
    }
    if (round.read.number > 0) sources_[self] = round.read.at(self % slots) + offset;
    take(round, root, offset, size_bytes);
  }
}

void TeamCollectives::take(const Round& round, std::optional<int> root, std::size_t offset, std::size_t size_bytes) {
  for (std::size_t block = 0; block < round.written.number; ++block) {
    const void* from = sources_[root ? static_cast<std::size_t>(*root) : block];
    if (std::byte* to = round.written.at(block) + offset; to != from) std::memmove(to, from, size_bytes);
  }
}

}  // namespace gradsync::detail::host
