#include "comm/host/engine.hpp"

#include <cmath>
#include <cstring>

#include "comm/base/hash.hpp"
#include "comm/base/profiler_range.hpp"
#include "comm/device/host/memory.hpp"
#include "comm/health/comparison.hpp"

namespace gradsync::detail::mpi {
namespace {

constexpr const char* kSharingAdvice =
    "Check the free memory and `ulimit -f`. Ranks in separate containers need room in one /dev/shm (in Docker: --ipc "
    "and "
    "--shm-size).";

std::shared_ptr<HostTeam> make_team(const Context& context, Transport& transport, const Tuning& tuning) {
  if (transport.hosts().members.size() == static_cast<std::size_t>(context.size)) return nullptr;
  std::error_code error;
  auto team =
      HostTeam::make(transport, Allreduce::stage_bytes(transport.hosts(), tuning), context.wait({"start-up"}), error);
  if (!team) {
    if (context.rank == 0) {
      context.log.warn(
          "the ranks of a host cannot share memory ({}), so they exchange MPI messages, which is slower. {}",
          error.message(), kSharingAdvice);
    }
    transport.separate_hosts();
    return nullptr;
  }
  context.failure->listen_to(team);
  return team;
}

}  // namespace

Engine::Engine(Context context, std::unique_ptr<Transport> transport, std::shared_ptr<SharedAllocations> allocations,
               const Tuning& tuning)
    : context_(std::move(context)),
      tuning_(tuning),
      block_bytes_(
          round_up(tuning.round_bytes / static_cast<std::size_t>(std::min(context_.size, 64)), 64 * sizeof(double))),
      half_bytes_(block_bytes_ * static_cast<std::size_t>(context_.size)),
      transport_(std::move(transport)),
      allocations_(std::move(allocations)),
      team_(make_team(context_, *transport_, tuning)),
      allreduce_(*transport_, team_.get(), *allocations_, tuning),
      shard_exchange_(*transport_, one_host() ? team_.get() : nullptr, *allocations_,
                      Allreduce::stage_bytes(transport_->hosts(), tuning), block_bytes_),
      collectives_(*transport_) {
  if (team_ && one_host())
    team_collectives_.emplace(*team_, *allocations_, Allreduce::stage_bytes(transport_->hosts(), tuning));
#if GRADSYNC_HAS_CUDA
  if (!context_.device.is_host()) bridge_ = make_device_bridge(context_, 2 * half_bytes_);
#endif
  bool& check = context_.diagnostics.check_operations;
  check = transport_->agree_on_max(check ? 1 : 0, context_.wait({"start-up"})) != 0;
  context_.log.info("MPI group of {} ranks on {} hosts, working on {}", context_.size,
                    transport_->hosts().members.size(), describe(context_.device));
}

bool Engine::calls_no_vendor(const Operation& operation) const {
  return operation.device.is_host() && !context_.diagnostics.check_operations &&
         (is_local(operation.kind) || (one_host() && is_collective(operation.kind)));
}

void Engine::begin_collective(const Signature& signature) {
  transport_->set_purpose(mix(signature.digest, ++sequence_));
}

void Engine::compare(const Signature& signature, const Wait& wait) {
  transport_->set_purpose(0);
  auto words = comparison_words(signature, context_.rank);
  for (std::uint64_t& word : words) word = transport_->agree_on_max(word, wait);
  if (all_equal(words)) return;
  const Finding finding = explain_comparison(signature, words, context_.rank, context_.size);
  wait.fail_with_inquiry(finding.cause, finding.culprits);
}

void Engine::execute(const Operation& operation, const Signature& signature, const Wait& wait) {
  const ProfilerRange range(operation.label);
  const bool on_device = !operation.device.is_host();
  if (on_device) bridge_->await_mark(wait);
  context_.recorder->advance(wait.label(), FlightRecorder::State::started);
  const bool collective = is_collective(operation.kind);
  if (collective && context_.diagnostics.check_operations) compare(signature, wait);
  // The two ends of a message differ in all but the type. A difference in count shows in the messages' lengths.
  collective ? begin_collective(signature) : transport_->set_purpose(1 + static_cast<std::uint64_t>(signature.dtype));
  if (operation.timing) operation.timing->started = Clock::now();

  if (on_device || operation.kind != Kind::allreduce) copy_segments(operation, operation.loads);
  run(operation, wait);
  copy_segments(operation, operation.stores);

  if (on_device) bridge_->flush(wait);
  if (operation.timing) operation.timing->done = Clock::now();
  context_.recorder->advance(wait.label(), FlightRecorder::State::done);
}

void Engine::run(const Operation& operation, const Wait& wait) {
  const bool on_device = !operation.device.is_host();
  switch (operation.kind) {
    case Kind::local: return;
    case Kind::barrier: return barrier(wait);
    case Kind::norm: return norm(operation, wait);
    case Kind::digest: return digest(operation, wait);
    case Kind::allreduce:
      return on_device ? allreduce_on_device(operation, wait)
                       : allreduce_.run(operation.outputs, operation, wait, operation.loads);
    case Kind::reduce_shards:
    case Kind::gather_shards:
      return on_device ? shards_on_device(operation, wait) : shard_exchange_.run(operation.outputs, operation, wait);
    default:
      const bool coalesces = operation.kind == Kind::broadcast && operation.outputs.size() > 1;
      return coalesces ? broadcast_coalesced(operation, wait) : run_in_rounds(operation, wait);
  }
}

void Engine::barrier(const Wait& wait) {
  if (team_) team_->meet({transport_->purpose()}, wait);
  if (!one_host()) transport_->agree_on_max(0, wait);
}

void Engine::copy_segments(const Operation& operation, std::span<const Segment> segments) {
  if (operation.device.is_host()) {
    host::copy_segments(segments, operation.dtype);
  } else {
    bridge_->copy_segments(segments, operation.dtype);
  }
}

void Engine::norm(const Operation& operation, const Wait& wait) {
  double sum = 0;
  if (operation.device.is_host()) {
    for (const Buffer& input : operation.inputs) sum += host::sum_squares(input);
  } else {
    const Buffer subtotals = bridge_->sum_squares(operation.inputs);
    for (const double subtotal :
         std::span(reinterpret_cast<const double*>(fetch(subtotals, wait).data()), subtotals.count)) {
      sum += subtotal;
    }
  }
  auto* report = static_cast<double*>(operation.report);
  report[0] = sum;
  const Buffer total{report, 1, DType::f64};
  allreduce_.run({&total, 1}, operation, wait);
  report[0] = std::sqrt(report[0]);
  report[1] = std::isfinite(report[0]) ? 0 : 1;
  if (operation.device.is_host()) return;
  std::memcpy(bridge_->pinned(), report, size_bytes(operation.outputs[0]));
  bridge_->copy(operation.outputs[0].data, bridge_->pinned(), size_bytes(operation.outputs[0]));
}

void Engine::digest(const Operation& operation, const Wait& wait) {
  if (operation.device.is_host()) {
    std::ranges::transform(operation.inputs, static_cast<std::uint64_t*>(operation.report), host::digest);
  } else {
    const Buffer digests = bridge_->digest(operation.inputs);
    std::memcpy(operation.report, fetch(digests, wait).data(), size_bytes(digests));
  }
}

// A message for each round, and not for each buffer.
void Engine::broadcast_coalesced(const Operation& operation, const Wait& wait) {
  if (context_.size == 1) return;
  const bool on_device = !operation.device.is_host();
  const bool is_root = operation.peer == context_.rank;
  buffers_.resize(operation.outputs.size());
  std::ranges::transform(operation.outputs, buffers_.begin(), as_bytes);
  const std::size_t total = total_count(buffers_);
  Concatenation data(buffers_);
  const Blocks packed{on_device ? bridge_->pinned() : at_least(scratch_, std::min(half_bytes_, total)), 1, 0};
  for (std::size_t begin = 0; begin < total; begin += half_bytes_) {
    const std::size_t count = std::min(half_bytes_, total - begin);
    if (is_root)
      on_device ? download(data, begin, count, packed.first) : gather(data, begin, count, packed.first, DType::u8);
    if (on_device) bridge_->flush(wait);
    run_round(operation, {is_root ? packed : Blocks(), is_root ? Blocks() : packed, count, DType::u8}, wait);
    if (!is_root)
      on_device ? upload(packed.first, data, begin, count) : scatter(packed.first, DType::u8, data, begin, count);
  }
}

void Engine::run_round(const Operation& operation, const Round& round, const Wait& wait) {
  if (team_collectives_ && is_collective(operation.kind)) {
    team_collectives_->run(operation, round, transport_->purpose(), wait);
  } else {
    collectives_.run(operation, round, wait);
  }
}

// Rounds bound the memory in between, and keep each message within MPI's `int` counts. The last round is always
// short, even if that makes it empty, so that ranks with different counts see a difference and not a pause.
void Engine::run_in_rounds(const Operation& operation, const Wait& wait) {
  for (std::size_t index = 0; index < std::max(operation.inputs.size(), operation.outputs.size()); ++index) {
    Round round = collectives_.whole(operation, index);
    const bool one_block = std::max(round.read.number, round.written.number) == 1;
    const std::size_t most = (one_block ? half_bytes_ : block_bytes_) / size_of(round.dtype);
    std::size_t left = round.count;
    do {
      round.count = std::min(most, left);
      if (operation.device.is_host()) {
        run_round(operation, round, wait);
      } else {
        run_through_pinned(operation, round, wait);
      }
      for (Blocks* blocks : {&round.read, &round.written}) {
        if (blocks->number > 0) blocks->first += round.block_bytes();
      }
      left -= round.count;
    } while (round.count == most);
  }
}

std::shared_ptr<void> Engine::allocate(std::size_t size_bytes, const Wait& wait) {
  if (!team_ || !one_host()) return host::allocate(size_bytes);
  begin_collective(Signature::of(wait.label().what));
  barrier(wait);
  const std::uint64_t largest = transport_->agree_on_max(size_bytes, wait);
  const std::uint64_t smallest = ~transport_->agree_on_max(~std::uint64_t{size_bytes}, wait);
  if (smallest != largest) wait.fail(fmt::format("ranks asked for sizes from {} to {} bytes", smallest, largest));

  std::error_code error;
  const auto memory = SharedMemory::map(*transport_, size_bytes, SharedMemory::Use::caller, wait, error);
  if (!memory) {
    if (context_.rank == 0) {
      context_.log.warn(
          "the ranks of a host cannot share {} MiB each ({}), so this memory is reduced in chunks, which is slower. {}",
          ceil_div(size_bytes, std::size_t{1} << 20), error.message(), kSharingAdvice);
    }
    return host::allocate(size_bytes);
  }
  allocations_->add(memory);
  return {memory, memory->part(team_->self())};
}

std::unique_ptr<Transport> Engine::split(int color, int key, const Wait& wait) {
  begin_collective(Signature::of(wait.label().what));
  // MPI would spin while it waits for a late rank, and could not name it.
  barrier(wait);
  return Transport::split(transport_->communicator(), color, key, tuning_.host_id, wait);
}

void Engine::abandon() noexcept {
  const bool messages_stopped = transport_->abandon();
  if (!messages_stopped || (bridge_ && !bridge_->settle())) context_.failure->mark_memory_at_risk();
}

}  // namespace gradsync::detail::mpi
