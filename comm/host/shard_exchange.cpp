#include "comm/host/shard_exchange.hpp"

#include <cstring>

namespace gradsync::detail::host {

ShardExchange::ShardExchange(Transport& transport, ShmGroup* shm, SharedAllocations& allocations,
                             std::size_t staging_bytes, std::size_t message_bytes, const Tuning& tuning)
    : transport_(transport),
      shm_(transport.hosts().ranks.size() == 1 ? shm : nullptr),
      placement_(shm_, allocations),
      ranks_(static_cast<std::size_t>(transport.size())),
      self_(static_cast<std::size_t>(transport.rank())),
      slot_bytes_(shm_ != nullptr ? staging_bytes / ranks_ : message_bytes),
      sources_(ranks_) {
  if (shm_ != nullptr || (shm == nullptr && ranks_ <= RecursiveExchange::kRadix)) return;
  relay_.emplace(transport, shm, shm != nullptr ? staging_bytes / ranks_ : message_bytes, tuning);
}

std::byte* ShardExchange::send_slot(std::size_t slot) {
  return (shm_ != nullptr ? shm_->staging_area(self_) : at_least(outgoing_, ranks_ * slot_bytes_)) +
         (slot * slot_bytes_);
}

std::byte* ShardExchange::recv_slot(std::size_t from, std::size_t slot) {
  if (from == self_) return send_slot(slot);
  if (shm_ != nullptr) return shm_->staging_area(from) + (slot * slot_bytes_);
  return at_least(incoming_, ranks_ * slot_bytes_) + (from * slot_bytes_);
}

template <class Post>
void ShardExchange::exchange(const Wait& wait, Post post) {
  if (shm_ != nullptr) return shm_->barrier(wait);
  for (std::size_t distance = 1; distance < ranks_; ++distance) post((self_ + distance) % ranks_);
  transport_.complete(wait);
}

void ShardExchange::reduce_scatter(std::span<const Buffer> buffers, const Partition& partition,
                                   std::span<const Buffer> outputs, const op::Reduction& scatter, const Wait& wait) {
  shards_.assign(buffers, partition, ranks_);
  if (relay_ && relay_->try_reduce_scatter(shards_, outputs, scatter, wait)) return;
  const Reduction params = reduce_params(scatter, ranks_);
  const bool direct = placement_.ranks_agree(transport_.tag(), buffers, wait) && params.from == scatter.dtype;
  direct ? reduce_direct(params, outputs, wait) : reduce_chunked(params, outputs, scatter.dtype, wait);
  placement_.release();
}

void ShardExchange::allgather(std::span<const Buffer> buffers, const Partition& partition, DType dtype,
                              const Wait& wait) {
  shards_.assign(buffers, partition, ranks_);
  if (relay_) return relay_->allgather(shards_, dtype, wait);
  placement_.ranks_agree(transport_.tag(), buffers, wait) ? gather_direct(wait) : gather_chunked(dtype, wait);
  placement_.release();
}

template <class Visit>
void ShardExchange::for_each_own(std::span<const Buffer> outputs, std::size_t begin, std::size_t most, Visit visit) {
  const Concatenation& own = shards_.of(self_);
  shards_.for_each(self_, begin, most, [&](const Buffer& terms, std::size_t offset) {
    visit(terms, part_of(outputs[own.current()], begin + offset - own.current_start(), 0).data, offset);
  });
}

void ShardExchange::reduce_direct(const Reduction& params, std::span<const Buffer> outputs, const Wait& wait) {
  for_each_own(outputs, 0, shards_.longest(), [&](const Buffer& terms, void* output, std::size_t /*offset*/) {
    const std::size_t index = shards_.of(self_).current();
    for (std::size_t rank = 0; rank < ranks_; ++rank) sources_[rank] = placement_.peer_address(index, terms, rank);
    reduce(params, sources_, {&output, 1}, terms.count);
  });
  await_readers(wait);
}

void ShardExchange::gather_direct(const Wait& wait) {
  for (std::size_t distance = 1; distance < ranks_; ++distance) {
    const std::size_t owner = (self_ + distance) % ranks_;
    shards_.for_each(owner, 0, shards_.longest(), [&](const Buffer& piece, std::size_t /*offset*/) {
      std::memcpy(piece.data, placement_.peer_address(shards_.of(owner).current(), piece, owner), size_bytes(piece));
    });
  }
  await_readers(wait);
}

// Send slot r holds this rank's data for owner r. Its own slot is used only to convert to a narrower wire type.
void ShardExchange::reduce_chunked(const Reduction& params, std::span<const Buffer> outputs, DType dtype,
                                   const Wait& wait) {
  const DType wire = params.from;
  const std::size_t width = size_of(wire);
  const std::size_t most = slot_bytes_ / width;
  // Even an empty operation has one round, so that a rank with mismatched counts does not succeed alone.
  for (std::size_t begin = 0; begin == 0 || begin < shards_.longest(); begin += most) {
    if (begin > 0) await_readers(wait);
    const auto count = [&](std::size_t owner) { return shards_.count(owner, begin, most); };
    const auto pack = [&](std::size_t owner) {
      gather(shards_.of(owner), begin, count(owner), send_slot(owner), wire);
      return send_slot(owner);
    };
    if (wire != dtype) pack(self_);
    for (std::size_t distance = 1; shm_ != nullptr && distance < ranks_; ++distance) pack((self_ + distance) % ranks_);
    exchange(wait, [&](std::size_t peer) {
      const std::byte* in_place = find_contiguous(shards_.of(peer), begin, count(peer), wire);
      transport_.send(in_place != nullptr ? in_place : pack(peer), count(peer) * width, static_cast<int>(peer));
      transport_.recv(recv_slot(peer, self_), count(self_) * width, static_cast<int>(peer));
    });
    for_each_own(outputs, begin, most, [&](const Buffer& terms, void* output, std::size_t offset) {
      for (std::size_t rank = 0; rank < ranks_; ++rank) sources_[rank] = recv_slot(rank, self_) + (offset * width);
      if (wire == dtype) sources_[self_] = terms.data;
      void* sum = wire == dtype ? output : send_slot(self_) + (offset * width);
      reduce(params, sources_, {&sum, 1}, terms.count);
      if (wire != dtype) convert({sum, terms.count, wire}, output, dtype);
    });
  }
}

void ShardExchange::gather_chunked(DType dtype, const Wait& wait) {
  const std::size_t width = size_of(dtype);
  // All ranks read the same data, so it can fill the whole shared-memory staging area instead of one slot.
  const std::size_t most = (shm_ != nullptr ? ranks_ : 1) * slot_bytes_ / width;
  for (std::size_t begin = 0; begin < shards_.longest(); begin += most) {
    if (begin > 0) await_readers(wait);
    const auto count = [&](std::size_t owner) { return shards_.count(owner, begin, most); };
    gather(shards_.of(self_), begin, count(self_), send_slot(0), dtype);
    exchange(wait, [&](std::size_t peer) {
      transport_.send(send_slot(0), count(self_) * width, static_cast<int>(peer));
      transport_.recv(recv_slot(peer, 0), count(peer) * width, static_cast<int>(peer));
    });
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      if (owner != self_) scatter(recv_slot(owner, 0), dtype, shards_.of(owner), begin, count(owner));
    }
  }
}

}  // namespace gradsync::detail::host
