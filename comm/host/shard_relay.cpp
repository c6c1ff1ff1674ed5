#include "comm/host/shard_relay.hpp"

#include <numeric>

#include "comm/host/two_levels.hpp"

namespace gradsync::detail::host {

ShardRelay::ShardRelay(Transport& transport, ShmGroup* shm, std::size_t slot_bytes, const Tuning& tuning)
    : transport_(transport),
      shm_(shm),
      ranks_(static_cast<std::size_t>(transport.size())),
      self_(static_cast<std::size_t>(transport.rank())),
      local_rank_(transport.hosts().local_rank),
      relays_(transport.hosts().fewest_ranks()),
      slot_bytes_(slot_bytes / sizeof(double) * sizeof(double)),
      area_offsets_(relays_),
      all_ranks_(RecursiveExchange::of_all_ranks(transport, tuning)),
      across_hosts_(RecursiveExchange::across_hosts(transport, tuning)) {
  for (const auto& ranks : transport.hosts().ranks) {
    for (std::size_t local_rank = 0; local_rank < ranks.size(); ++local_rank) {
      area_offsets_[local_rank % relays_] += slot_bytes_;
    }
  }
  std::exclusive_scan(area_offsets_.begin(), area_offsets_.end(), area_offsets_.begin(), std::size_t{0});
}

template <class Visit>
void ShardRelay::for_each_chunk(Shards& shards, DType wire, const Wait& wait, Visit visit) {
  if (shm_ != nullptr) shm_->exchange_headers({transport_.tag()}, wait);
  const std::size_t most = slot_bytes_ / size_of(wire);
  // Even an empty operation has one round, so that a rank with mismatched counts does not succeed alone.
  for (std::size_t begin = 0; begin == 0 || begin < shards.longest(); begin += most) {
    visit(Chunk{shards, wire, begin, most, wait});
  }
}

template <class Visit>
void ShardRelay::for_each_piece(const Chunk& chunk, std::size_t relay, Visit visit) const {
  const auto& hosts = transport_.hosts().ranks;
  std::size_t offset_bytes = 0;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    for (std::size_t local_rank = relay; local_rank < hosts[host].size(); local_rank += relays_) {
      const auto rank = static_cast<std::size_t>(hosts[host][local_rank]);
      const std::size_t count = chunk.shards.count(rank, chunk.begin, chunk.most);
      visit(Piece{rank, host, offset_bytes, count});
      offset_bytes += count * size_of(chunk.wire);
    }
  }
}

ShardRelay::Piece ShardRelay::lay_out(const Chunk& chunk) {
  counts_.assign(transport_.hosts().ranks.size(), 0);
  Piece own{};
  std::size_t total = 0;
  for_each_piece(chunk, local_rank_ % relays_, [&](const Piece& piece) {
    counts_[piece.host] += piece.count;
    total += piece.count;
    if (piece.rank == self_) own = piece;
  });
  if (local_rank_ < relays_) at_least(packed_, total * size_of(chunk.wire));
  return own;
}

bool ShardRelay::try_reduce_scatter(Shards& shards, std::span<const Buffer> outputs, const op::Reduction& scatter,
                                    const Wait& wait) {
  const Reduction params = reduce_params(scatter, ranks_);
  const bool narrowed = params.from != scatter.dtype;
  Concatenation output(outputs);
  if (scatter.arithmetic.deterministic) {
    std::size_t total = 0;
    for (std::size_t rank = 0; rank < ranks_; ++rank) total += shards.count(rank, 0, shards.longest());
    const bool small = all_ranks_.is_small(total * size_of(params.from), true);
    if (small) reduce_in_order(shards, total, params, output, wait);
    return small;
  }
  // A rank that is alone on one of two hosts would send twice as much, because a host's sums go out in the wide type.
  // The caller then falls back to the all-to-all.
  const bool widens = TwoLevels::sum_type(params, narrowed) != params.from;
  if (widens && relays_ == 1 && transport_.hosts().ranks.size() == 2) return false;
  for_each_chunk(shards, params.from, wait, [&](const Chunk& chunk) { reduce_chunk(chunk, params, narrowed, output); });
  return true;
}

// A relay keeps its own terms out of its staging area, where others may still be reading the last round's results.
void ShardRelay::reduce_chunk(const Chunk& chunk, const Reduction& params, bool narrowed, Concatenation& outputs) {
  const Piece own = lay_out(chunk);
  const auto terms = [&](std::size_t local_rank, std::size_t relay) {
    return local_rank == relay ? packed_.data() : area(local_rank, relay);
  };
  for (std::size_t relay = 0; relay < relays_; ++relay) {
    for_each_piece(chunk, relay, [&](const Piece& piece) {
      gather(chunk.shards.of(piece.rank), chunk.begin, piece.count, terms(local_rank_, relay) + piece.offset_bytes,
             chunk.wire);
    });
  }
  barrier(chunk.wait);
  const std::size_t relay = local_rank_ % relays_;
  // A relay's own piece is the first of its host's, so this is also where it puts the results of them all.
  std::byte* result = area(relay, relay) + own.offset_bytes;
  if (shm_ == nullptr) {
    across_hosts_.reduce_scatter(packed_.data(), counts_, params, result, chunk.wait);
  } else if (relay == local_rank_) {
    const TwoLevels levels = TwoLevels::of(params, narrowed, transport_.hosts(), local_weights_);
    const std::size_t total = std::accumulate(counts_.begin(), counts_.end(), std::size_t{0});
    std::byte* sums = at_least(host_sums_, total * size_of(levels.within_host.to));
    sources_.resize(shm_->size());
    for (std::size_t local_rank = 0; local_rank < shm_->size(); ++local_rank) {
      sources_[local_rank] = terms(local_rank, relay);
    }
    const std::array<void*, 1> destination{sums};
    reduce(levels.within_host, sources_, destination, total);
    across_hosts_.reduce_scatter(sums, counts_, levels.across_hosts, result, chunk.wait);
  }
  barrier(chunk.wait);
  scatter(result, chunk.wire, outputs, chunk.begin, own.count);
}

void ShardRelay::reduce_in_order(Shards& shards, std::size_t total, const Reduction& params, Concatenation& outputs,
                                 const Wait& wait) {
  const DType wire = params.from;
  const Buffer all{at_least(packed_, total * size_of(wire)), total, wire};
  Buffer own;
  for (std::size_t rank = 0, begin = 0; rank < ranks_; ++rank) {
    const Buffer piece = part_of(all, begin, shards.count(rank, 0, total));
    gather(shards.of(rank), 0, piece.count, bytes_of(piece), wire);
    if (rank == self_) own = piece;
    begin += piece.count;
  }
  all_ranks_.allreduce(all, params, true, bytes_of(all), wait);
  scatter(bytes_of(own), wire, outputs, 0, own.count);
}

void ShardRelay::allgather(Shards& shards, DType dtype, const Wait& wait) {
  for_each_chunk(shards, dtype, wait, [&](const Chunk& chunk) { gather_chunk(chunk); });
}

void ShardRelay::gather_chunk(const Chunk& chunk) {
  const Piece own = lay_out(chunk);
  // The other ranks may still be reading the last round.
  if (chunk.begin > 0) barrier(chunk.wait);
  std::byte* pieces = area(local_rank_ % relays_, local_rank_ % relays_);
  gather(chunk.shards.of(self_), chunk.begin, own.count, pieces + own.offset_bytes, chunk.wire);
  barrier(chunk.wait);
  if (local_rank_ < relays_) across_hosts_.allgather(pieces, counts_, chunk.wire, chunk.wait);
  barrier(chunk.wait);
  for (std::size_t relay = 0; relay < relays_; ++relay) {
    for_each_piece(chunk, relay, [&](const Piece& piece) {
      if (piece.rank == self_) return;
      scatter(area(relay, relay) + piece.offset_bytes, chunk.wire, chunk.shards.of(piece.rank), chunk.begin,
              piece.count);
    });
  }
}

}  // namespace gradsync::detail::host
