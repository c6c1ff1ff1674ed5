#include "comm/host/allreduce.hpp"

#include <numeric>

namespace gradsync::detail::host {
namespace {

std::size_t smallest_host(const Hosts& hosts) {
  return std::ranges::min_element(hosts.members, {}, &std::vector<int>::size)->size();
}

std::size_t slot_bytes(const Hosts& hosts, const Tuning& tuning) {
  // A slot holds a whole number of `Slice` units of the widest type.
  const std::size_t stage = hosts.members.size() == 1 ? tuning.stage_bytes : tuning.round_bytes;
  return round_up(ceil_div(stage, smallest_host(hosts)), 64 * sizeof(double));
}

}  // namespace

std::size_t Allreduce::stage_bytes(const Hosts& hosts, const Tuning& tuning) {
  return smallest_host(hosts) * slot_bytes(hosts, tuning);
}

Allreduce::Allreduce(Transport& transport, HostTeam* team, SharedAllocations& allocations, const Tuning& tuning)
    : transport_(transport),
      team_(team),
      placement_(team, allocations),
      zero_loads_(transport.hosts().members.size() == 1 ? team : nullptr, stage_bytes(transport.hosts(), tuning)),
      round_bytes_(tuning.round_bytes),
      owners_(smallest_host(transport.hosts())),
      slot_bytes_(slot_bytes(transport.hosts(), tuning)),
      all_ranks_(static_cast<std::size_t>(transport.size())) {
  std::iota(all_ranks_.begin(), all_ranks_.end(), 0);
  const Hosts& hosts = transport.hosts();
  if (hosts.member >= owners_) return;
  for (const auto& members : hosts.members) counterparts_.push_back(members[hosts.member]);
}

void Allreduce::run(std::span<const Buffer> buffers, const op::Reduction& operation, const Wait& wait,
                    std::span<const Segment> loads) {
  zero_loads_.load(loads, buffers, operation.dtype);
  const Arithmetic& arithmetic = operation.arithmetic;
  const Reduction recipe = recipe_for(operation, all_ranks_.size());
  const Task task{buffers, total_count(buffers), recipe, wait, recipe.from != operation.dtype};
  if (transport_.size() == 1 && arithmetic.scale == 1 && task.recipe.weights.empty()) return;
  const bool one_host = transport_.hosts().members.size() == 1;
  const bool shared = team_ != nullptr && placement_.meet(transport_.tag(), buffers, wait, zero_loads_.count());
  const bool reads_others = shared && !task.narrowed;
  reads_others ? zero_loads_.exchange(wait) : zero_loads_.fill(buffers);
  if (reads_others) {
    direct(task);
  } else if (team_ != nullptr && (one_host || !arithmetic.deterministic)) {
    staged(task);
  } else {
    flat(task);
  }
  placement_.forget();
}

void Allreduce::direct(const Task& task) {
  const Slice own = Slice::of(task.count, team_->size(), team_->self());
  sources_.resize(team_->size());
  destinations_.resize(team_->size());
  Concatenation data(task.buffers);
  for (std::size_t done = 0; done < own.count;) {
    const std::size_t count = zero_loads_.advance(own.begin + done, own.count - done);
    data.for_each(own.begin + done, count, [&](const Buffer& piece, std::size_t) {
      for (std::size_t member = 0; member < team_->size(); ++member) {
        destinations_[member] = placement_.twin(data.current(), piece, member);
        sources_[member] = zero_loads_.source(member, destinations_[member]);
      }
      reduce(task.recipe, sources_, destinations_, piece.count);
    });
    done += count;
  }
  team_->barrier(task.wait);
}

std::byte* Allreduce::slot(std::size_t member, std::size_t owner) const {
  return team_->stage(member) + (owner * slot_bytes_);
}

// A rank puts its terms for each other owner into that owner's slot of its own stage, and the result of its own slice
// into the remaining slot. Two barriers a round are enough to keep any slot from being rewritten while it is read.
void Allreduce::staged(const Task& task) {
  const std::size_t self = team_->self();
  const DType wire = task.recipe.from;
  const std::size_t per_round = owners_ * (slot_bytes_ / size_of(wire));
  Concatenation data(task.buffers);
  for (std::size_t begin = 0; begin < task.count; begin += per_round) {
    const std::size_t count = std::min(per_round, task.count - begin);
    for (std::size_t owner = 0; owner < owners_; ++owner) {
      const Slice slice = Slice::of(count, owners_, owner);
      if (owner != self) gather(data, begin + slice.begin, slice.count, slot(self, owner), wire);
    }
    team_->barrier(task.wait);
    if (self < owners_) {
      const Slice own = Slice::of(count, owners_, self);
      if (task.narrowed) {
        const Buffer terms{at_least(narrowed_, slot_bytes_), own.count, wire};
        gather(data, begin + own.begin, own.count, bytes_of(terms), wire);
        Concatenation narrowed({&terms, 1});
        reduce_staged_slice(task, narrowed, 0, own.count);
      } else {
        reduce_staged_slice(task, data, begin + own.begin, own.count);
      }
    }
    team_->barrier(task.wait);
    for (std::size_t owner = 0; owner < owners_; ++owner) {
      const Slice slice = Slice::of(count, owners_, owner);
      if (owner != self || task.narrowed) scatter(slot(owner, owner), wire, data, begin + slice.begin, slice.count);
    }
  }
}

void Allreduce::reduce_staged_slice(const Task& task, Concatenation& data, std::size_t begin, std::size_t count) {
  const std::size_t self = team_->self();
  const std::size_t width = size_of(task.recipe.from);
  const auto sources_of = [&](const Buffer& piece, std::size_t offset) -> std::span<const void* const> {
    sources_.resize(team_->size());
    for (std::size_t member = 0; member < team_->size(); ++member) {
      sources_[member] = member == self ? piece.data : slot(member, self) + (offset * width);
    }
    return sources_;
  };
  if (counterparts_.size() == 1) {
    data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
      const std::array<void*, 2> destinations{piece.data, slot(self, self) + (offset * width)};
      reduce(task.recipe, sources_of(piece, offset), destinations, piece.count);
    });
    return;
  }

  const bool widens = task.recipe.op <= ReduceOp::mean && !task.narrowed;
  const DType partial_type = widens ? wide_type(task.recipe.from) : task.recipe.from;
  // A host's sum could overflow a narrow wire where its share of the mean does not.
  const double early_divisor = task.narrowed ? task.recipe.divisor : 1;
  member_weights_.clear();
  for (const int rank : transport_.hosts().here()) {
    if (!task.recipe.weights.empty()) member_weights_.push_back(task.recipe.weights[static_cast<std::size_t>(rank)]);
  }
  const Buffer partial{at_least(outgoing_, count * size_of(partial_type)), count, partial_type};
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    const std::array<void*, 1> destination{bytes_of(partial) + (offset * size_of(partial_type))};
    reduce({.from = task.recipe.from,
            .to = partial_type,
            .op = task.recipe.op,
            .divisor = early_divisor,
            .weights = member_weights_},
           sources_of(piece, offset), destination, piece.count);
  });
  Task weighed = task;
  weighed.recipe.weights = {};
  weighed.recipe.divisor /= early_divisor;
  by_messages(weighed, counterparts_, transport_.hosts().host, partial, slot(self, self));
  scatter(slot(self, self), task.recipe.to, data, begin, count);
}

void Allreduce::flat(const Task& task) {
  const DType dtype = task.recipe.from;
  const std::size_t per_round = round_bytes_ / size_of(dtype);
  Concatenation data(task.buffers);
  for (std::size_t begin = 0; begin < task.count; begin += per_round) {
    const std::size_t count = std::min(per_round, task.count - begin);
    // A round that is one piece already needs no copy.
    std::byte* round = nullptr;
    data.for_each(begin, count, [&](const Buffer& piece, std::size_t) {
      if (piece.count == count && !task.narrowed) round = bytes_of(piece);
    });
    const bool packs = round == nullptr;
    if (packs) gather(data, begin, count, round = at_least(outgoing_, count * size_of(dtype)), dtype);
    by_messages(task, all_ranks_, static_cast<std::size_t>(transport_.rank()), {round, count, dtype}, round);
    if (packs) scatter(round, dtype, data, begin, count);
  }
}

void Allreduce::by_messages(const Task& task, std::span<const int> peers, std::size_t self, const Buffer& terms,
                            std::byte* result) {
  const std::size_t term_width = size_of(terms.dtype);
  const std::size_t result_width = size_of(task.recipe.to);
  const Slice own = Slice::of(terms.count, peers.size(), self);
  std::byte* incoming = at_least(incoming_, peers.size() * own.count * term_width);
  // Each rank starts with a different peer, so that no link takes all first messages at once.
  const auto for_each_other = [&](auto visit) {
    for (std::size_t distance = 1; distance < peers.size(); ++distance) {
      const std::size_t index = (self + distance) % peers.size();
      visit(index, Slice::of(terms.count, peers.size(), index));
    }
    transport_.complete(task.wait);
  };

  sources_.resize(peers.size());
  sources_[self] = bytes_of(terms) + (own.begin * term_width);
  for_each_other([&](std::size_t index, Slice theirs) {
    std::byte* landing = incoming + (index * own.count * term_width);
    sources_[index] = landing;
    transport_.send(bytes_of(terms) + (theirs.begin * term_width), theirs.count * term_width, peers[index]);
    transport_.recv(landing, own.count * term_width, peers[index]);
  });

  Reduction recipe = task.recipe;
  recipe.from = terms.dtype;
  const std::array<void*, 1> own_result{result + (own.begin * result_width)};
  reduce(recipe, sources_, own_result, own.count);

  for_each_other([&](std::size_t index, Slice theirs) {
    transport_.send(own_result[0], own.count * result_width, peers[index]);
    transport_.recv(result + (theirs.begin * result_width), theirs.count * result_width, peers[index]);
  });
}

}  // namespace gradsync::detail::host
