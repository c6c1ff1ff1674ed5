// How an engine gets at device memory: in rounds, through the bridge's pinned memory.
#include <cstring>

#include "comm/host/engine.hpp"

namespace gradsync::detail::mpi {

void Engine::download(Concatenation& data, std::size_t begin, std::size_t count, std::byte* to) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    bridge_->copy(to + (offset * size_of(piece.dtype)), piece.data, size_bytes(piece));
  });
}

void Engine::upload(const std::byte* from, Concatenation& data, std::size_t begin, std::size_t count) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    bridge_->copy(piece.data, from + (offset * size_of(piece.dtype)), size_bytes(piece));
  });
}

void Engine::allreduce_on_device(const Operation& operation, const Wait& wait) {
  const std::size_t total = total_count(operation.outputs);
  std::byte* pinned = bridge_->pinned();
  Concatenation data(operation.outputs);
  std::size_t begin = 0;
  do {
    const Buffer round{pinned, std::min(2 * half_bytes_ / size_of(operation.dtype), total - begin), operation.dtype};
    download(data, begin, round.count, pinned);
    bridge_->flush(wait);
    allreduce_.run({&round, 1}, operation, wait);
    upload(pinned, data, begin, round.count);
    begin += round.count;
  } while (begin < total);
}

// A round is one buffer whose slices hold the next part of each owner's shards. What pads them is never read.
void Engine::shards_on_device(const Operation& operation, const Wait& wait) {
  const auto ranks = static_cast<std::size_t>(context_.size);
  const auto self = static_cast<std::size_t>(context_.rank);
  const bool reduces = operation.kind == Kind::reduce_shards;
  const std::size_t most = 2 * block_bytes_ / size_of(operation.dtype);
  shards_.assign(operation.outputs, ranks);
  for (std::size_t begin = 0; begin < shards_.longest(); begin += most) {
    const Buffer round{bridge_->pinned(), ranks * Slice::stride(shards_.count(0, begin, most), 1), operation.dtype};
    const auto slice = [&](std::size_t owner) { return bytes_of(Slice::of(round, ranks, owner)); };
    for (std::size_t owner = 0; owner < ranks; ++owner) {
      if (reduces || owner == self) download(shards_.of(owner), begin, shards_.count(owner, begin, most), slice(owner));
    }
    bridge_->flush(wait);
    shard_exchange_.run({&round, 1}, operation, wait);
    for (std::size_t owner = 0; owner < ranks; ++owner) {
      if (reduces == (owner == self)) upload(slice(owner), shards_.of(owner), begin, shards_.count(owner, begin, most));
    }
  }
}

void Engine::run_through_pinned(const Operation& operation, const Round& round, const Wait& wait) {
  const std::size_t block_bytes = round.block_bytes();
  Round pinned = round;
  pinned.read = {bridge_->pinned(), round.read.number, block_bytes};
  pinned.written = {bridge_->pinned() + half_bytes_, round.written.number, block_bytes};
  for (std::size_t i = 0; i < round.read.number; ++i) bridge_->copy(pinned.read.at(i), round.read.at(i), block_bytes);
  bridge_->flush(wait);
  run_round(operation, pinned, wait);
  for (std::size_t i = 0; i < round.written.number; ++i) {
    bridge_->copy(round.written.at(i), pinned.written.at(i), block_bytes);
  }
}

std::vector<std::byte>& Engine::fetch(const Buffer& results, const Wait& wait) {
  const std::size_t total = size_bytes(results);
  std::byte* copy = at_least(scratch_, total);
  for (std::size_t begin = 0; begin < total; begin += half_bytes_) {
    const std::size_t count = std::min(half_bytes_, total - begin);
    bridge_->copy(bridge_->pinned(), bytes_of(results) + begin, count);
    bridge_->flush(wait);
    std::memcpy(copy + begin, bridge_->pinned(), count);
  }
  return scratch_;
}

}  // namespace gradsync::detail::mpi
