#include "tests/sim/exchange.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tests/sim/state.hpp"

namespace gradsync::sim {
namespace {

template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclFloat64: return visit(double{});
    case ncclFloat32: return visit(float{});
    case ncclFloat16: return visit(__half{});
    case ncclBfloat16: return visit(__nv_bfloat16{});
    case ncclInt64: return visit(std::int64_t{});
    case ncclInt32: return visit(std::int32_t{});
    case ncclUint8: return visit(std::uint8_t{});
    default: misuse("an NCCL type that is not simulated");
  }
}

/// `terms` holds `count` elements from each rank. An average multiplies each by 1/n rounded to `T`, as NCCL does.
template <class T>
void fold(const T* terms, std::size_t count, std::size_t ranks, std::size_t first, ncclRedOp_t op, T* result) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  if (std::is_integral_v<T> && op == ncclAvg) misuse("an average of integers is not simulated");
  const auto round = [](auto value) { return static_cast<Wide>(static_cast<T>(value)); };
  const Wide factor = round(op == ncclAvg ? 1.0 / static_cast<double>(ranks) : 1.0);
  for (std::size_t i = 0; i < count; ++i) {
    const auto term = [&](std::size_t hop) {
      return round(static_cast<Wide>(terms[((first + hop) % ranks * count) + i]) * factor);
    };
    Wide total = term(0);
    for (std::size_t hop = 1; hop < ranks; ++hop) {
      const Wide next = term(hop);
      if (op == ncclMin || op == ncclMax) {
        total = op == ncclMin ? std::min(total, next) : std::max(total, next);
      } else if constexpr (std::is_integral_v<T>) {
        total = static_cast<T>(static_cast<std::uint64_t>(total) + static_cast<std::uint64_t>(next));
      } else {
        total = round(total + next);
      }
    }
    result[i] = static_cast<T>(total);
  }
}

/// Drops what `move` takes from the front of `pieces`. Returns whether it took anything.
template <class Pieces, class Move>
bool drain(Pieces& pieces, Move move) {
  bool moved_any = false;
  while (!pieces.empty()) {
    const std::size_t moved = pieces.front().empty() ? 0 : move(pieces.front());
    moved_any = moved_any || moved > 0;
    pieces.front() = pieces.front().subspan(moved);
    if (pieces.front().empty()) {
      pieces.pop_front();
    } else if (moved == 0) {
      break;
    }
  }
  return moved_any;
}

const std::byte* bytes(const void* data) { return static_cast<const std::byte*>(data); }
std::byte* bytes(void* data) { return static_cast<std::byte*>(data); }

}  // namespace

std::size_t width_of(ncclDataType_t type) {
  return with_type(type, [](auto element) { return sizeof(element); });
}

Exchange::Phase& Exchange::add_phase() {
  point_to_point_ = false;
  Phase& phase = phases_.emplace_back();
  phase.sends.resize(static_cast<std::size_t>(size_));
  phase.receives.resize(static_cast<std::size_t>(size_));
  return phase;
}

void Exchange::reduce_parts(const std::vector<std::span<const std::byte>>& parts, std::byte* result,
                            ncclDataType_t type, ncclRedOp_t op) {
  const auto self = static_cast<std::size_t>(rank_);
  const std::size_t ranks = parts.size();
  const std::size_t own_bytes = parts[self].size();
  std::byte* terms = scratch_.emplace_back(ranks * own_bytes).data();
  Phase& phase = add_phase();
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    phase.sends[peer].push_back(parts[peer]);
    phase.receives[peer].emplace_back(terms + (peer * own_bytes), own_bytes);
  }
  phase.then = [=] {
    with_type(type, [&]<class T>(T) {
      fold(reinterpret_cast<const T*>(terms), own_bytes / sizeof(T), ranks, self + 1, op, reinterpret_cast<T*>(result));
    });
  };
}

void Exchange::all_reduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op) {
  const auto ranks = static_cast<std::size_t>(size_);
  const auto self = static_cast<std::size_t>(rank_);
  const auto offset = [&](std::size_t rank) { return count * rank / ranks * width_of(type); };
  std::vector<std::span<const std::byte>> parts;
  parts.reserve(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    parts.emplace_back(bytes(from) + offset(rank), bytes(from) + offset(rank + 1));
  }
  reduce_parts(parts, bytes(to) + offset(self), type, op);
  Phase& gather = add_phase();
  for (std::size_t peer = 0; peer < ranks; ++peer) {
    if (peer == self) continue;
    gather.sends[peer].emplace_back(bytes(to) + offset(self), parts[self].size());
    gather.receives[peer].emplace_back(bytes(to) + offset(peer), parts[peer].size());
  }
}

void Exchange::reduce_scatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op) {
  const std::size_t part_bytes = count * width_of(type);
  std::vector<std::span<const std::byte>> parts(static_cast<std::size_t>(size_));
  for (std::size_t rank = 0; rank < parts.size(); ++rank) parts[rank] = {bytes(from) + (rank * part_bytes), part_bytes};
  reduce_parts(parts, bytes(to), type, op);
}

void Exchange::all_gather(const void* from, void* to, std::size_t size_bytes) {
  Phase& phase = add_phase();
  for (std::size_t peer = 0; peer < phase.sends.size(); ++peer) {
    phase.sends[peer].emplace_back(bytes(from), size_bytes);
    phase.receives[peer].emplace_back(bytes(to) + (peer * size_bytes), size_bytes);
  }
}

void Exchange::broadcast(const void* from, void* to, std::size_t size_bytes, int root) {
  Phase& phase = add_phase();
  phase.receives[static_cast<std::size_t>(root)].emplace_back(bytes(to), size_bytes);
  if (rank_ != root) return;
  for (auto& pieces : phase.sends) pieces.emplace_back(bytes(from), size_bytes);
}

void Exchange::send(const void* from, std::size_t size_bytes, int peer) {
  (point_to_point_ ? phases_.back() : add_phase())
      .sends[static_cast<std::size_t>(peer)]
      .emplace_back(bytes(from), size_bytes);
  point_to_point_ = true;
}

void Exchange::receive(void* to, std::size_t size_bytes, int peer) {
  (point_to_point_ ? phases_.back() : add_phase())
      .receives[static_cast<std::size_t>(peer)]
      .emplace_back(bytes(to), size_bytes);
  point_to_point_ = true;
}

bool Exchange::advance(Fabric& fabric) {
  while (!phases_.empty()) {
    Phase& phase = phases_.front();
    bool moved = false;
    bool done = true;
    for (int peer = 0; peer < size_; ++peer) {
      auto& sends = phase.sends[static_cast<std::size_t>(peer)];
      auto& receives = phase.receives[static_cast<std::size_t>(peer)];
      moved = drain(sends, [&](auto piece) { return fabric.send(peer, piece); }) || moved;
      moved = drain(receives, [&](auto piece) { return fabric.receive(peer, piece); }) || moved;
      done = done && sends.empty() && receives.empty();
    }
    if (done) {
      if (phase.then) phase.then();
      phases_.pop_front();
    } else if (!moved) {
      return false;
    }
  }
  return true;
}

}  // namespace gradsync::sim
