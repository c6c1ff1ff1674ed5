#include "comm/host/shard_exchange.hpp"

#include <cstring>

namespace gradsync::detail::mpi {

ShardExchange::ShardExchange(Transport& transport, HostTeam* team, SharedAllocations& allocations,
                             std::size_t stage_bytes, std::size_t message_bytes)
    : transport_(transport),
      team_(team),
      placement_(team, allocations),
      ranks_(static_cast<std::size_t>(transport.size())),
      self_(static_cast<std::size_t>(transport.rank())),
      slot_bytes_(team != nullptr ? stage_bytes / ranks_ : message_bytes),
      sources_(ranks_) {}

std::byte* ShardExchange::outbox(std::size_t slot) {
  return (team_ != nullptr ? team_->stage(self_) : at_least(outgoing_, ranks_ * slot_bytes_)) + (slot * slot_bytes_);
}

std::byte* ShardExchange::inbox(std::size_t from, std::size_t slot) {
  if (from == self_) return outbox(slot);
  if (team_ != nullptr) return team_->stage(from) + (slot * slot_bytes_);
  return at_least(incoming_, ranks_ * slot_bytes_) + (from * slot_bytes_);
}

template <class Post>
void ShardExchange::deliver(const Wait& wait, Post post) {
  if (team_ != nullptr) return team_->barrier(wait);
  for (std::size_t distance = 1; distance < ranks_; ++distance) post((self_ + distance) % ranks_);
  transport_.complete(wait);
}

void ShardExchange::release(const Wait& wait) {
  if (team_ != nullptr) team_->barrier(wait);
}

void ShardExchange::run(std::span<const Buffer> buffers, const Operation& operation, const Wait& wait) {
  shards_.assign(buffers, ranks_);
  const bool shared = team_ != nullptr && placement_.meet(transport_.purpose(), buffers, wait);
  if (operation.kind == Kind::gather_shards) {
    shared ? gather_direct(wait) : gather_posted(operation.dtype, wait);
  } else if (const host::Reduction recipe = recipe_for(operation, ranks_); shared && recipe.from == operation.dtype) {
    reduce_direct(recipe, wait);
  } else {
    reduce_posted(recipe, operation.dtype, wait);
  }
  placement_.forget();
}

void ShardExchange::reduce_direct(const host::Reduction& recipe, const Wait& wait) {
  shards_.for_each(self_, 0, shards_.longest(), [&](const Buffer& piece, std::size_t /*offset*/) {
    const std::size_t index = shards_.of(self_).current();
    for (std::size_t rank = 0; rank < ranks_; ++rank) sources_[rank] = placement_.twin(index, piece, rank);
    reduce(recipe, sources_, {&piece.data, 1}, piece.count);
  });
  release(wait);
}

void ShardExchange::gather_direct(const Wait& wait) {
  for (std::size_t distance = 1; distance < ranks_; ++distance) {
    const std::size_t owner = (self_ + distance) % ranks_;
    shards_.for_each(owner, 0, shards_.longest(), [&](const Buffer& piece, std::size_t /*offset*/) {
      std::memcpy(piece.data, placement_.twin(shards_.of(owner).current(), piece, owner), size_bytes(piece));
    });
  }
  release(wait);
}

// Slot r holds this rank's terms for owner r. Its own go there only to be narrowed.
void ShardExchange::reduce_posted(const host::Reduction& recipe, DType dtype, const Wait& wait) {
  const DType wire = recipe.from;
  const std::size_t width = size_of(wire);
  const std::size_t most = slot_bytes_ / width;
  for (std::size_t begin = 0; begin < shards_.longest(); begin += most) {
    const auto count = [&](std::size_t owner) { return shards_.count(owner, begin, most); };
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      if (owner != self_ || wire != dtype) gather(shards_.of(owner), begin, count(owner), outbox(owner), wire);
    }
    deliver(wait, [&](std::size_t peer) {
      transport_.send(outbox(peer), count(peer) * width, static_cast<int>(peer));
      transport_.recv(inbox(peer, self_), count(self_) * width, static_cast<int>(peer));
    });
    shards_.for_each(self_, begin, most, [&](const Buffer& piece, std::size_t offset) {
      for (std::size_t rank = 0; rank < ranks_; ++rank) sources_[rank] = inbox(rank, self_) + (offset * width);
      void* own = wire == dtype ? piece.data : outbox(self_) + (offset * width);
      sources_[self_] = own;
      reduce(recipe, sources_, {&own, 1}, piece.count);
      host::convert({own, piece.count, wire}, piece.data, dtype);
    });
    release(wait);
  }
}

void ShardExchange::gather_posted(DType dtype, const Wait& wait) {
  const std::size_t width = size_of(dtype);
  // All read the same, so it can fill a whole stage.
  const std::size_t most = (team_ != nullptr ? ranks_ : 1) * slot_bytes_ / width;
  for (std::size_t begin = 0; begin < shards_.longest(); begin += most) {
    const auto count = [&](std::size_t owner) { return shards_.count(owner, begin, most); };
    gather(shards_.of(self_), begin, count(self_), outbox(0), dtype);
    deliver(wait, [&](std::size_t peer) {
      transport_.send(outbox(0), count(self_) * width, static_cast<int>(peer));
      transport_.recv(inbox(peer, 0), count(peer) * width, static_cast<int>(peer));
    });
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      if (owner != self_) scatter(inbox(owner, 0), dtype, shards_.of(owner), begin, count(owner));
    }
    release(wait);
  }
}

}  // namespace gradsync::detail::mpi
