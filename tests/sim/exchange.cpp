#include "tests/sim/exchange.hpp"

#include <algorithm>
#include <bitset>
#include <cstring>

#include "tests/sim/fold.hpp"
#include "tests/sim/memory.hpp"
#include "tests/sim/scheduler.hpp"

namespace gradsync::sim {
namespace {

using Kind = Operation::Kind;

/// A reduction is done in slices of this size, so that the terms which a rank receives stay in the CPU's cache.
constexpr std::size_t kSliceBytes = std::size_t{256} << 10;

/// Advances each peer's transfers in order, and removes those that are finished. Returns whether any bytes moved.
template <class Transfer, class Move>
bool drain(std::vector<Transfer>& transfers, Move move) {
  bool moved_any = false;
  std::bitset<Fabric::kMostRanks> busy;
  for (auto& [peer, bytes] : transfers) {
    if (busy[static_cast<std::size_t>(peer)] || bytes.empty()) continue;
    const std::size_t moved = move(peer, bytes);
    moved_any = moved_any || moved > 0;
    bytes = bytes.subspan(moved);
    busy[static_cast<std::size_t>(peer)] = !bytes.empty();
  }
  std::erase_if(transfers, [](const Transfer& transfer) { return transfer.bytes.empty(); });
  return moved_any;
}

std::span<const std::byte> slice_of(std::span<const std::byte> part, std::size_t offset) {
  return offset < part.size() ? part.subspan(offset, std::min(kSliceBytes, part.size() - offset)) : part.first(0);
}

}  // namespace

void require_buffers(const Operation& operation, int rank, int world_size) {
  const Kind kind = operation.kind;
  const bool reads = kind != Kind::receive && (kind != Kind::broadcast || rank == operation.peer);
  const bool writes = kind != Kind::send && (kind != Kind::reduce || rank == operation.peer);
  if (reads) require_registered(operation.from, operation.size_bytes(kind == Kind::all_gather ? 1 : world_size));
  if (writes) require_registered(operation.to, operation.size_bytes(kind == Kind::reduce_scatter ? 1 : world_size));
}

Exchange::Exchange(Fabric& fabric, std::vector<Operation> operations) : fabric_(fabric) {
  for (const Operation& operation : operations) require_buffers(operation, fabric.rank(), fabric.size());
  Phase point_to_point;
  for (const Operation& each : operations) {
    if (each.kind == Kind::send) {
      point_to_point.sends.push_back({each.peer, {static_cast<const std::byte*>(each.from), each.size_bytes(1)}});
    } else if (each.kind == Kind::receive) {
      point_to_point.receives.push_back({each.peer, {static_cast<std::byte*>(each.to), each.size_bytes(1)}});
    }
  }
  std::erase_if(operations, [](const Operation& each) { return !each.is_collective(); });
  std::ranges::stable_sort(operations, std::greater(),
                           [&](const Operation& each) { return each.size_bytes(fabric.size()); });
  for (const Operation& operation : operations) add_collective(operation);
  phases_.push_back(std::move(point_to_point));
}

void Exchange::add_collective(const Operation& operation) {
  const auto ranks = static_cast<std::size_t>(fabric_.size());
  const auto self = static_cast<std::size_t>(fabric_.rank());
  const auto* from = static_cast<const std::byte*>(operation.from);
  auto* to = static_cast<std::byte*>(operation.to);
  const std::size_t width = width_of(operation.type);
  const std::size_t count = operation.size_bytes(fabric_.size()) / width;
  const bool rooted = operation.kind == Kind::broadcast || operation.kind == Kind::reduce;
  // The larger buffer is divided into one part for each rank. In a broadcast or a reduce, the root's part is all of it.
  const auto offset = [&](std::size_t rank) {
    if (rooted) return rank > static_cast<std::size_t>(operation.peer) ? count * width : 0;
    return count * rank / ranks * width;
  };
  const auto parts_of = [&](const std::byte* buffer) {
    Parts parts;
    for (std::size_t rank = 0; rank < ranks; ++rank)
      parts.emplace_back(buffer + offset(rank), buffer + offset(rank + 1));
    return parts;
  };
  switch (operation.kind) {
    case Kind::all_reduce:
      reduce_parts(parts_of(from), to + offset(self), operation);
      return gather_parts(parts_of(to), to + offset(self), to);
    case Kind::reduce_scatter:
    case Kind::reduce: return reduce_parts(parts_of(from), to, operation);
    default: return gather_parts(parts_of(to), from, to);
  }
}

void Exchange::reduce_parts(const Parts& parts, std::byte* result, const Operation& operation) {
  const auto self = static_cast<std::size_t>(fabric_.rank());
  const std::size_t ranks = parts.size();
  const std::size_t longest = std::ranges::max(parts, {}, &std::span<const std::byte>::size).size();
  const std::size_t stride = std::min(kSliceBytes, parts[self].size());
  std::byte* const arrivals = terms_.emplace_back(new std::byte[ranks * stride]).get();
  for (std::size_t offset = 0; offset < longest; offset += kSliceBytes) {
    Phase& phase = phases_.emplace_back();
    const auto own = slice_of(parts[self], offset);
    std::vector<const std::byte*> terms;
    for (std::size_t hop = 1; hop < ranks; ++hop) {
      const std::size_t peer = (self + hop) % ranks;
      phase.sends.push_back({static_cast<int>(peer), slice_of(parts[peer], offset)});
      phase.receives.push_back({static_cast<int>(peer), {arrivals + (peer * stride), own.size()}});
      terms.push_back(arrivals + (peer * stride));
    }
    terms.push_back(own.data());
    if (own.empty()) continue;
    phase.then = [=] { fold(terms, own.size(), operation.type, operation.op, result + offset); };
  }
}

void Exchange::gather_parts(const Parts& parts, const std::byte* own, std::byte* to) {
  const std::size_t own_bytes = parts[static_cast<std::size_t>(fabric_.rank())].size();
  Phase& phase = phases_.emplace_back();
  for (int peer = 0; const auto& part : parts) {
    std::byte* const place = to + (part.data() - to);
    if (peer != fabric_.rank()) {
      phase.sends.push_back({peer, {own, own_bytes}});
      phase.receives.push_back({peer, {place, part.size()}});
    } else if (place != own && own_bytes > 0) {
      phase.then = [=] { std::memmove(place, own, own_bytes); };
    }
    ++peer;
  }
}

bool Exchange::advance() {
  while (!phases_.empty()) {
    Phase& phase = phases_.front();
    const bool sent = drain(phase.sends, [&](int peer, auto bytes) { return fabric_.send(peer, bytes); });
    const bool received = drain(phase.receives, [&](int peer, auto bytes) { return fabric_.receive(peer, bytes); });
    if (phase.sends.empty() && phase.receives.empty()) {
      if (phase.then) phase.then();
      phases_.pop_front();
    } else if (!sent && !received) {
      return false;
    }
    note_progress();
  }
  return true;
}

}  // namespace gradsync::sim
