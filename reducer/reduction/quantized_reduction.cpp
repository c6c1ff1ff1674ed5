#include "reducer/reduction/quantized_reduction.hpp"

#include "comm/base/hash.hpp"
#include "comm/group/exchanges.hpp"

namespace gradsync::detail {
namespace {

using kernels::coded_bytes;
using kernels::kBlockElements;

/// On a GPU each round costs five launches, so one holds a bucket of the default size. On the host, small rounds stay
/// in cache from stage to stage, and the network is never left without data for long.
std::size_t round_bytes_for(const Context& context) {
  constexpr std::size_t kMostBytes = std::size_t{8} << 20;
  if (!context.device.is_host()) return kMostBytes;
  return std::clamp(static_cast<std::size_t>(context.size) << 17, std::size_t{1} << 20, kMostBytes);
}

/// Returns a size for messages that holds at least one block, and no more than a small model needs.
std::size_t message_bytes_for(const ParameterTable& table, const ShardMap& shards, int ranks, std::size_t round_bytes) {
  std::size_t needed_bytes = 0;
  for (int owner = 0; owner < ranks; ++owner) {
    std::size_t size_bytes = 0;
    for (ParameterId id = 0; id < table.size(); ++id) size_bytes += coded_bytes(shards.in_charge(id, owner).count);
    needed_bytes = std::max(needed_bytes, size_bytes);
  }
  return std::max(coded_bytes(kBlockElements),
                  std::min(needed_bytes, kernels::padded(round_bytes / static_cast<std::size_t>(ranks))));
}

/// Returns how many of `count` elements fit into `room_bytes`: all of them, or else some whole blocks.
std::size_t count_that_fits(std::size_t count, std::size_t room_bytes) {
  if (coded_bytes(count) <= room_bytes) return count;
  std::size_t fitting = room_bytes / (kBlockElements + sizeof(float)) * kBlockElements;
  if (coded_bytes(fitting) > room_bytes) fitting -= kBlockElements;
  return fitting;
}

}  // namespace

QuantizedReduction::QuantizedReduction(Backend& backend, const ParameterTable& table, const GradientStore& store,
                                       const ReducerOptions& options, std::optional<std::size_t> round_bytes)
    : backend_(backend),
      store_(store),
      options_(options),
      ranks_(static_cast<std::size_t>(backend.context().size)),
      self_(static_cast<std::size_t>(backend.context().rank)),
      message_bytes_(message_bytes_for(table, store.shards(), backend.context().size,
                                       round_bytes.value_or(round_bytes_for(backend.context())))),
      scratch_(backend.allocate(2 * ranks_ * message_bytes_, Memory::group)),
      dense_(backend, store, options) {}

void QuantizedReduction::set_plan(const Plan& plan) {
  dense_.set_plan(plan);
  buckets_ = std::vector<CodedBucket>(plan.buckets.size());
  for (std::size_t index = 0; index < buckets_.size(); ++index) {
    CodedBucket& bucket = buckets_[index];
    bucket.members = plan.buckets[index].parameters;
    const DType dtype = store_.buffer_of(bucket.members[0]).dtype;
    if (dtype == DType::f64) continue;
    cut_into_rounds(bucket);
    for (Round& round : bucket.rounds) describe_operations(round, dtype);
  }
}

// A shard is cut only between blocks, so the rounds do not change which elements share a scale.
void QuantizedReduction::cut_into_rounds(CodedBucket& bucket) const {
  const auto add_round = [&] {
    return bucket.rounds.insert(bucket.rounds.end(), {std::vector<std::vector<Piece>>(ranks_)});
  };
  add_round();
  for (std::size_t owner = 0; owner < ranks_; ++owner) {
    auto round = bucket.rounds.begin();
    std::size_t used_bytes = 0;
    for (std::size_t member = 0; member < bucket.members.size(); ++member) {
      for (Shard rest = store_.shards().in_charge(bucket.members[member], static_cast<int>(owner)); rest.count > 0;) {
        const std::size_t count = count_that_fits(rest.count, message_bytes_ - used_bytes);
        if (count == 0) {
          if (++round == bucket.rounds.end()) round = add_round();
          used_bytes = 0;
          continue;
        }
        round->pieces[owner].push_back({member, {rest.begin, count}, used_bytes});
        used_bytes += coded_bytes(count);
        bucket.wire_bytes += coded_bytes(count);
        rest = {rest.begin + count, rest.count - count};
      }
    }
  }
}

void QuantizedReduction::describe_operations(Round& round, DType dtype) const {
  const Context& context = backend_.context();
  const auto message = [&](std::byte* data, std::size_t owner) {
    const std::vector<Piece>& pieces = round.pieces[owner];
    const std::size_t size_bytes =
        pieces.empty() ? 0 : pieces.back().offset_bytes + coded_bytes(pieces.back().elements.count);
    return Buffer{data, size_bytes, DType::u8, context.device};
  };
  std::vector<Buffer> for_owners;
  std::vector<Buffer> from_ranks;
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    for_owners.push_back(message(message_for(rank), rank));
    from_ranks.push_back(rank == self_ ? for_owners.back() : message(message_from(rank), self_));
  }
  const auto add_stage = [&](const Stage& stage) {
    const auto run = [&stage, dtype](LocalWork& work) { work.recode(stage.spans, dtype, stage.recoding); };
    round.operations.push_back({.device = context.device, .body = op::Compute{.run = run}});
  };
  const auto add_exchange = [&](op::Exchange exchange) {
    exchange.signature.kind = Kind::collective;
    round.operations.push_back({.device = context.device, .body = std::move(exchange)});
  };
  add_stage(round.encode);
  add_exchange(op::alltoallv(for_owners, from_ranks, context.rank));
  add_stage(round.sum);
  if (options_.sharded) return;
  add_exchange(op::allgatherv(for_owners[self_], for_owners, context.rank));
  add_stage(round.decode);
}

// The copies are never run: codes are made from where a load would read, and decoded to where a store would write.
void QuantizedReduction::find_places(const CodedBucket& bucket, const Copies& copies) {
  places_.clear();
  std::size_t next = 0;
  for (const ParameterId id : bucket.members) {
    const Buffer own = as_buffer(store_.buffer_of(id));
    Place& place = places_.emplace_back(own, own);
    if (next == copies.loads.size() || copies.loads[next].to != own.data || copies.loads[next].count != own.count)
      continue;
    place.source.data = const_cast<void*>(copies.loads[next].from);
    if (copies.loads_everything && copies.stores[next].count > 0) {
      // With `sharded`, the store covers only this rank's shard.
      const Segment& store = copies.stores[next];
      place.target.data =
          static_cast<std::byte*>(store.to) - (static_cast<const std::byte*>(store.from) - bytes_of(own));
    }
    ++next;
  }
}

void QuantizedReduction::fill_in(Round& round, const CodedBucket& bucket, const BucketLaunch& launch) const {
  for (Stage* stage : {&round.encode, &round.sum, &round.decode}) stage->spans.clear();
  for (std::size_t owner = 0; owner < ranks_; ++owner) {
    for (const auto& [member, elements, offset_bytes] : round.pieces[owner]) {
      const void* source = part_of(places_[member].source, elements).data;
      void* target = part_of(places_[member].target, elements).data;
      const std::uint64_t key = mix(0, bucket.members[member]) + elements.begin;
      if (owner == self_) {
        round.sum.spans.push_back({source, target, elements.count, offset_bytes, key});
        continue;
      }
      const std::size_t in_scratch_bytes = (owner * message_bytes_) + offset_bytes;
      round.encode.spans.push_back({source, nullptr, elements.count, in_scratch_bytes, key});
      round.decode.spans.push_back({nullptr, target, elements.count, in_scratch_bytes, key});
    }
  }
  // A rank codes each element once, as a term or as the sum, so one seed serves both stages.
  const std::uint64_t seed = mix(0, launch.label.step, self_);
  const bool averages = options_.op == ReduceOp::mean;
  round.encode.recoding = {.plain_term = 0, .coded_sum = message_for(0), .seed = seed};
  round.sum.recoding = {.term_count = ranks_,
                        .messages = message_from(0),
                        .stride_bytes = message_bytes_,
                        .plain_term = self_,
                        .coded_sum = options_.sharded ? nullptr : message_for(self_),
                        .factor = averages ? 1 / static_cast<float>(ranks_) : 1,
                        .weights = launch.weights,
                        .total = averages && launch.weights != nullptr ? launch.weights + ranks_ : nullptr,
                        .seed = seed};
  round.decode.recoding = {.messages = message_for(0)};
}

Ticket QuantizedReduction::launch(const BucketLaunch& bucket) {
  CodedBucket& coded = buckets_[bucket.index];
  if (coded.rounds.empty()) return dense_.launch(bucket);
  find_places(coded, bucket.copies);
  Ticket last = 0;
  for (Round& round : coded.rounds) {
    fill_in(round, coded, bucket);
    for (Operation& operation : round.operations) {
      bucket.stamp(operation, last == 0);
      last = backend_.submit(operation);
    }
  }
  return last;
}

std::vector<const Operation*> QuantizedReduction::sample(const BucketLaunch& bucket) {
  const std::list<Round>& rounds = buckets_[bucket.index].rounds;
  if (rounds.empty()) return dense_.sample(bucket);
  std::vector<const Operation*> operations;
  for (const Operation& operation : rounds.front().operations) operations.push_back(&operation);
  return operations;
}

std::size_t QuantizedReduction::wire_bytes(std::size_t index) const {
  return buckets_[index].rounds.empty() ? dense_.wire_bytes(index) : buckets_[index].wire_bytes;
}

}  // namespace gradsync::detail
