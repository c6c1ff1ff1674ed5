#include "comm/host/allreduce.hpp"

#include "comm/host/two_levels.hpp"

namespace gradsync::detail::host {
namespace {

std::size_t slot_bytes(const Hosts& hosts, const Tuning& tuning) {
  // A slot is a multiple of 64 f64, because slices begin at multiples of 64 elements.
  const std::size_t area_bytes = hosts.ranks.size() == 1 ? tuning.staging_bytes : tuning.round_bytes;
  return round_up(ceil_div(area_bytes, hosts.fewest_ranks()), 64 * sizeof(double));
}

}  // namespace

std::size_t Allreduce::staging_bytes(const Hosts& hosts, const Tuning& tuning) {
  return hosts.fewest_ranks() * slot_bytes(hosts, tuning);
}

Allreduce::Allreduce(Transport& transport, ShmGroup* shm, SharedAllocations& allocations, const Tuning& tuning)
    : transport_(transport),
      shm_(shm),
      placement_(shm, allocations),
      zero_loads_(transport.hosts().ranks.size() == 1 ? shm : nullptr, staging_bytes(transport.hosts(), tuning)),
      round_bytes_(tuning.round_bytes),
      parcel_limit_bytes_(shm == nullptr ? 0 : std::min(ShmGroup::kParcelBytes, tuning.small_bytes()) / shm->size()),
      owners_(transport.hosts().fewest_ranks()),
      slot_bytes_(slot_bytes(transport.hosts(), tuning)),
      all_ranks_(RecursiveExchange::of_all_ranks(transport, tuning)),
      across_hosts_(RecursiveExchange::across_hosts(transport, tuning)) {}

void Allreduce::run(std::span<const Buffer> buffers, const op::Reduction& operation, const Wait& wait,
                    std::span<const Segment> loads) {
  zero_loads_.load(loads, buffers, operation.dtype);
  const Arithmetic& arithmetic = operation.arithmetic;
  const Reduction params = reduce_params(operation, static_cast<std::size_t>(transport_.size()));
  const Task task{buffers, total_count(buffers), params, wait, params.from != operation.dtype};
  if (transport_.size() == 1 && arithmetic.scale == 1 && task.params.weights.empty()) return;
  const bool one_host = transport_.hosts().ranks.size() == 1;
  if (one_host && !task.narrowed && task.count * size_of(params.from) < parcel_limit_bytes_) {
    zero_loads_.fill(buffers);
    return in_parcels(task);
  }
  const bool shared = placement_.ranks_agree(transport_.tag(), buffers, wait, zero_loads_.count());
  const bool reads_others = shared && !task.narrowed;
  reads_others ? zero_loads_.exchange(wait) : zero_loads_.fill(buffers);
  if (reads_others) {
    direct(task);
  } else if (shm_ != nullptr && (one_host || !arithmetic.deterministic)) {
    chunked(task);
  } else {
    flat(task, arithmetic.deterministic);
  }
  placement_.release();
}

void Allreduce::in_parcels(const Task& task) {
  Concatenation data(task.buffers);
  gather(data, 0, task.count, shm_->next_parcel(), task.params.from);
  shm_->exchange_headers({transport_.tag()}, task.wait);
  sources_.resize(shm_->size());
  data.for_each(0, task.count, [&](const Buffer& piece, std::size_t offset) {
    for (std::size_t local_rank = 0; local_rank < shm_->size(); ++local_rank)
      sources_[local_rank] = shm_->last_parcel(local_rank) + (offset * size_of(piece.dtype));
    reduce(task.params, sources_, std::array{piece.data}, piece.count);
  });
}

void Allreduce::direct(const Task& task) {
  const Slice own = Slice::of(task.count, shm_->size(), shm_->self());
  sources_.resize(shm_->size());
  destinations_.resize(shm_->size());
  Concatenation data(task.buffers);
  for (std::size_t done = 0; done < own.count;) {
    const std::size_t count = zero_loads_.advance(own.begin + done, own.count - done);
    data.for_each(own.begin + done, count, [&](const Buffer& piece, std::size_t) {
      for (std::size_t local_rank = 0; local_rank < shm_->size(); ++local_rank) {
        destinations_[local_rank] = placement_.peer_address(data.current(), piece, local_rank);
        sources_[local_rank] = zero_loads_.source(local_rank, destinations_[local_rank]);
      }
      reduce(task.params, sources_, destinations_, piece.count);
    });
    done += count;
  }
  shm_->barrier(task.wait);
}

// In each round a rank copies its data for each other owner into that owner's slot of its own staging area. After a
// barrier, each owner reduces its slice into the slots that it has read, and after a second one all ranks copy the
// results out. A cache line then moves once each way, which takes half the time of a result in a slot of its own.
// Across hosts the result comes from the network, and goes into the owner's remaining slot.
void Allreduce::chunked(const Task& task) {
  const std::size_t self = shm_->self();
  const bool one_host = transport_.hosts().ranks.size() == 1;
  const DType wire = task.params.from;
  const std::size_t per_round = owners_ * (slot_bytes_ / size_of(wire));
  Concatenation data(task.buffers);
  for (std::size_t begin = 0; begin < task.count; begin += per_round) {
    const std::size_t count = std::min(per_round, task.count - begin);
    for (std::size_t owner = 0; owner < owners_; ++owner) {
      const Slice slice = Slice::of(count, owners_, owner);
      if (owner != self) gather(data, begin + slice.begin, slice.count, slot(self, owner), wire);
    }
    shm_->barrier(task.wait);
    if (self < owners_) {
      const Slice own = Slice::of(count, owners_, self);
      if (task.narrowed) {
        const Buffer terms{at_least(narrowed_, slot_bytes_), own.count, wire};
        gather(data, begin + own.begin, own.count, bytes_of(terms), wire);
        Concatenation narrowed({&terms, 1});
        reduce_own_slice(task, narrowed, 0, own.count);
      } else {
        reduce_own_slice(task, data, begin + own.begin, own.count);
      }
    }
    shm_->barrier(task.wait);
    for (std::size_t owner = 0; owner < owners_; ++owner) {
      const Slice slice = Slice::of(count, owners_, owner);
      if (owner != self || task.narrowed)
        scatter(slot(one_host ? self : owner, owner), wire, data, begin + slice.begin, slice.count);
    }
  }
}

void Allreduce::reduce_own_slice(const Task& task, Concatenation& data, std::size_t begin, std::size_t count) {
  const std::size_t self = shm_->self();
  const std::size_t width = size_of(task.params.from);
  const auto sources_of = [&](const Buffer& piece, std::size_t offset) -> std::span<const void* const> {
    sources_.resize(shm_->size());
    for (std::size_t local_rank = 0; local_rank < shm_->size(); ++local_rank) {
      sources_[local_rank] = local_rank == self ? piece.data : slot(local_rank, self) + (offset * width);
    }
    return sources_;
  };
  if (transport_.hosts().ranks.size() == 1) {
    data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
      destinations_.resize(shm_->size());
      for (std::size_t local_rank = 0; local_rank < shm_->size(); ++local_rank) {
        destinations_[local_rank] =
            local_rank == self && !task.narrowed ? piece.data : slot(local_rank, self) + (offset * width);
      }
      reduce(task.params, sources_of(piece, offset), destinations_, piece.count);
    });
    return;
  }

  const TwoLevels levels = TwoLevels::of(task.params, task.narrowed, transport_.hosts(), local_weights_);
  const DType partial_type = levels.within_host.to;
  const Buffer partial{at_least(outgoing_, count * size_of(partial_type)), count, partial_type};
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    const std::array<void*, 1> destination{bytes_of(partial) + (offset * size_of(partial_type))};
    reduce(levels.within_host, sources_of(piece, offset), destination, piece.count);
  });
  across_hosts_.allreduce(partial, levels.across_hosts, false, slot(self, self), task.wait);
  scatter(slot(self, self), task.params.to, data, begin, count);
}

void Allreduce::flat(const Task& task, bool deterministic) {
  const DType dtype = task.params.from;
  const std::size_t per_round = round_bytes_ / size_of(dtype);
  Concatenation data(task.buffers);
  for (std::size_t begin = 0; begin < task.count; begin += per_round) {
    const std::size_t count = std::min(per_round, task.count - begin);
    std::byte* round = find_contiguous(data, begin, count, dtype);
    const bool packs = round == nullptr;
    if (packs) gather(data, begin, count, round = at_least(outgoing_, count * size_of(dtype)), dtype);
    all_ranks_.allreduce({round, count, dtype}, task.params, deterministic, round, task.wait);
    if (packs) scatter(round, dtype, data, begin, count);
  }
}

}  // namespace gradsync::detail::host
