#include "comm/mpi/allreduce.hpp"

#include <cstring>
#include <numeric>

#include "comm/hash.hpp"

namespace gradsync::detail::mpi {
namespace {

std::size_t smallest_host(const Hosts& hosts) {
  return std::ranges::min_element(hosts.members, {}, &std::vector<int>::size)->size();
}

std::size_t slot_bytes(const Hosts& hosts, const Tuning& tuning) {
  // A slot holds a whole number of `Slice` units of the widest type.
  const std::size_t stage = hosts.members.size() == 1 ? tuning.stage_bytes : tuning.round_bytes;
  return round_up(ceil_div(stage, smallest_host(hosts)), 64 * sizeof(double));
}

void gather(Concatenation& data, std::size_t begin, std::size_t count, std::byte* to) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    std::memcpy(to + (offset * size_of(piece.dtype)), piece.data, size_bytes(piece));
  });
}

void scatter(const std::byte* from, Concatenation& data, std::size_t begin, std::size_t count) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    std::memcpy(piece.data, from + (offset * size_of(piece.dtype)), size_bytes(piece));
  });
}

void reduce(host::Reduction recipe, std::span<const void* const> sources, std::span<void* const> destinations,
            std::size_t count) {
  recipe.sources = sources;
  recipe.destinations = destinations;
  recipe.count = count;
  host::reduce(recipe);
}

std::byte* at_least(std::vector<std::byte>& scratch, std::size_t size_bytes) {
  if (scratch.size() < size_bytes) scratch.resize(size_bytes);
  return scratch.data();
}

host::Reduction recipe_for(const Operation& operation, std::size_t ranks) {
  const Arithmetic& arithmetic = operation.arithmetic;
  host::Reduction recipe{.from = operation.dtype,
                         .to = operation.dtype,
                         .op = arithmetic.op,
                         .divisor = arithmetic.divisor(static_cast<int>(ranks)),
                         .scale = arithmetic.scale};
  if (operation.weights == nullptr) return recipe;
  const std::span weights(operation.weights, ranks);
  if (std::ranges::any_of(weights, [](double weight) { return weight != 1; })) recipe.weights = weights;
  if (arithmetic.op == ReduceOp::mean) recipe.divisor = operation.weights[ranks] > 0 ? operation.weights[ranks] : 1;
  return recipe;
}

}  // namespace

std::size_t Allreduce::stage_bytes(const Hosts& hosts, const Tuning& tuning) {
  return smallest_host(hosts) * slot_bytes(hosts, tuning);
}

Allreduce::Allreduce(Transport& transport, HostTeam* team, SharedAllocations& allocations, const Tuning& tuning)
    : transport_(transport),
      team_(team),
      allocations_(allocations),
      round_bytes_(tuning.round_bytes),
      owners_(smallest_host(transport.hosts())),
      slot_bytes_(slot_bytes(transport.hosts(), tuning)),
      all_ranks_(static_cast<std::size_t>(transport.size())) {
  std::iota(all_ranks_.begin(), all_ranks_.end(), 0);
  const Hosts& hosts = transport.hosts();
  if (hosts.member >= owners_) return;
  for (const auto& members : hosts.members) counterparts_.push_back(members[hosts.member]);
}

void Allreduce::run(std::span<const Buffer> buffers, const Operation& operation, const Wait& wait) {
  const Arithmetic& arithmetic = operation.arithmetic;
  const Task task{buffers, total_count(buffers), recipe_for(operation, all_ranks_.size()), wait};
  if (transport_.size() == 1 && arithmetic.scale == 1 && task.recipe.weights.empty()) return;
  const bool one_host = transport_.hosts().members.size() == 1;
  const bool shared = team_ != nullptr && team_->meet({transport_.purpose(), locate(buffers)}, wait);
  if (shared) {
    direct(task);
  } else if (team_ != nullptr && (one_host || !arithmetic.deterministic)) {
    staged(task);
  } else {
    flat(task);
  }
  homes_.clear();
}

/// Finds each buffer's allocation, and returns their `Intent::placement`.
std::uint64_t Allreduce::locate(std::span<const Buffer> buffers) {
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

void Allreduce::direct(const Task& task) {
  const Slice own = Slice::of(task.count, team_->size(), team_->self());
  sources_.resize(team_->size());
  destinations_.resize(team_->size());
  Concatenation data(task.buffers);
  data.for_each(own.begin, own.count, [&](const Buffer& piece, std::size_t) {
    const SharedMemory& home = *homes_[data.current()];
    const std::ptrdiff_t offset = bytes_of(piece) - home.part(team_->self());
    for (std::size_t member = 0; member < team_->size(); ++member) {
      sources_[member] = destinations_[member] = home.part(member) + offset;
    }
    reduce(task.recipe, sources_, destinations_, piece.count);
  });
  team_->barrier(task.wait);
}

std::byte* Allreduce::slot(std::size_t member, std::size_t owner) const {
  return team_->stage(member) + (owner * slot_bytes_);
}

// A rank puts its terms for each other owner into that owner's slot of its own stage, and the result of its own slice
// into the remaining slot. Two barriers a round are enough to keep any slot from being rewritten while it is read.
void Allreduce::staged(const Task& task) {
  const std::size_t self = team_->self();
  const std::size_t per_round = owners_ * (slot_bytes_ / size_of(task.recipe.from));
  Concatenation data(task.buffers);
  for (std::size_t begin = 0; begin < task.count; begin += per_round) {
    const std::size_t count = std::min(per_round, task.count - begin);
    for (std::size_t owner = 0; owner < owners_; ++owner) {
      const Slice slice = Slice::of(count, owners_, owner);
      if (owner != self) gather(data, begin + slice.begin, slice.count, slot(self, owner));
    }
    team_->barrier(task.wait);
    if (self < owners_) {
      const Slice own = Slice::of(count, owners_, self);
      reduce_staged_slice(task, data, begin + own.begin, own.count);
    }
    team_->barrier(task.wait);
    for (std::size_t owner = 0; owner < owners_; ++owner) {
      const Slice slice = Slice::of(count, owners_, owner);
      if (owner != self) scatter(slot(owner, owner), data, begin + slice.begin, slice.count);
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

  const DType partial_type = task.recipe.op <= ReduceOp::mean ? wide_type(task.recipe.from) : task.recipe.from;
  member_weights_.clear();
  for (const int rank : transport_.hosts().here()) {
    if (!task.recipe.weights.empty()) member_weights_.push_back(task.recipe.weights[static_cast<std::size_t>(rank)]);
  }
  const Buffer partial{at_least(outgoing_, count * size_of(partial_type)), count, partial_type};
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    const std::array<void*, 1> destination{bytes_of(partial) + (offset * size_of(partial_type))};
    reduce({.from = task.recipe.from, .to = partial_type, .op = task.recipe.op, .weights = member_weights_},
           sources_of(piece, offset), destination, piece.count);
  });
  Task weighed = task;
  weighed.recipe.weights = {};
  by_messages(weighed, counterparts_, transport_.hosts().host, partial, slot(self, self));
  scatter(slot(self, self), data, begin, count);
}

void Allreduce::flat(const Task& task) {
  const DType dtype = task.recipe.from;
  const std::size_t per_round = round_bytes_ / size_of(dtype);
  Concatenation data(task.buffers);
  for (std::size_t begin = 0; begin < task.count; begin += per_round) {
    const std::size_t count = std::min(per_round, task.count - begin);
    std::byte* round = at_least(outgoing_, count * size_of(dtype));
    gather(data, begin, count, round);
    by_messages(task, all_ranks_, static_cast<std::size_t>(transport_.rank()), {round, count, dtype}, round);
    scatter(round, data, begin, count);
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
    transport_.recv(landing, own.count * term_width, peers[index]);
    transport_.send(bytes_of(terms) + (theirs.begin * term_width), theirs.count * term_width, peers[index]);
  });

  host::Reduction recipe = task.recipe;
  recipe.from = terms.dtype;
  const std::array<void*, 1> own_result{result + (own.begin * result_width)};
  reduce(recipe, sources_, own_result, own.count);

  for_each_other([&](std::size_t index, Slice theirs) {
    transport_.recv(result + (theirs.begin * result_width), theirs.count * result_width, peers[index]);
    transport_.send(own_result[0], own.count * result_width, peers[index]);
  });
}

}  // namespace gradsync::detail::mpi
