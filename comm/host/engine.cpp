#include "comm/host/engine.hpp"

#include <cmath>

#include "comm/base/hash.hpp"
#include "comm/base/profiler_range.hpp"
#include "comm/health/comparison.hpp"

namespace gradsync::detail::host {
namespace {

constexpr const char* kSharingAdvice =
    "Check the free memory and `ulimit -f`. Ranks in separate containers need room in one /dev/shm (in Docker: --ipc "
    "and --shm-size).";

std::shared_ptr<ShmGroup> make_shm_group(const Context& context, Transport& transport, const Tuning& tuning) {
  if (transport.hosts().ranks.size() == static_cast<std::size_t>(context.size)) return nullptr;
  std::error_code error;
  auto shm =
      ShmGroup::make(transport, Allreduce::staging_bytes(transport.hosts(), tuning), context.wait({"start-up"}), error);
  if (!shm) {
    if (context.rank == 0) {
      context.log.warn(
          "the ranks of a host cannot share memory ({}), so they exchange {} messages, which is slower. {}",
          error.message(), transport.names().library, kSharingAdvice);
    }
    transport.separate_hosts();
    return nullptr;
  }
  context.failure->add_notifier(shm);
  return shm;
}

/// Describes all of `buffer` as one block, which this rank either sends or receives.
Round one_way(const Buffer& buffer, bool sends) {
  const Blocks block = Blocks::of(buffer, 1);
  return {sends ? block : Blocks(), sends ? Blocks() : block, buffer.count, buffer.dtype};
}

}  // namespace

Engine::Engine(Context context, std::unique_ptr<Transport> transport, std::shared_ptr<SharedAllocations> allocations,
               const Tuning& tuning)
    : context_(std::move(context)),
      block_bytes_(
          round_up(tuning.round_bytes / static_cast<std::size_t>(std::min(context_.size, 64)), 64 * sizeof(double))),
      round_bytes_(block_bytes_ * ranks()),
      transport_(std::move(transport)),
      allocations_(std::move(allocations)),
      shm_(make_shm_group(context_, *transport_, tuning)),
      allreduce_(*transport_, shm_.get(), *allocations_, tuning),
      shard_exchange_(*transport_, shm_.get(), *allocations_, Allreduce::staging_bytes(transport_->hosts(), tuning),
                      block_bytes_, tuning),
      message_exchange_(*transport_, round_bytes_) {
  if (shm_ && one_host())
    shm_collectives_.emplace(*shm_, *allocations_, Allreduce::staging_bytes(transport_->hosts(), tuning));
  // After a failure this object may be leaked on purpose, and it must not keep the monitor and its sockets alive.
  context_.monitor = nullptr;
#if GRADSYNC_HAS_CUDA
  if (!context_.device.is_host())
    staging_ = std::make_unique<DeviceStaging>(context_, make_device_bridge(context_, 2 * round_bytes_), block_bytes_);
#endif
  bool& check = context_.diagnostics.check_operations;
  check = transport_->agree_on_max(check ? 1 : 0, context_.wait({"start-up"})) != 0;
  context_.log.info("{} group of {} ranks on {} hosts, working on {}", transport_->names().library, context_.size,
                    transport_->hosts().ranks.size(), describe(context_.device));
}

bool Engine::can_run_inline(const Operation& operation, const Signature& signature) const {
  const auto* compute = std::get_if<op::Compute>(&operation.body);
  if (operation.is<op::Exchange>() || (compute != nullptr && compute->progress)) return false;
  return operation.device.is_host() && !context_.diagnostics.check_operations &&
         (signature.kind == Kind::local || (one_host() && is_collective(signature.kind)));
}

void Engine::begin_collective(const Signature& signature) { transport_->set_tag(mix(signature.digest, ++sequence_)); }

void Engine::compare(const Signature& signature, const Wait& wait) {
  transport_->set_tag(0);
  auto words = comparison_words(signature, context_.rank);
  for (std::uint64_t& word : words) word = transport_->agree_on_max(word, wait);
  if (all_equal(words)) return;
  const Finding finding = explain_comparison(signature, words, context_.rank, context_.size);
  wait.fail_with_inquiry(finding.cause, finding.culprits);
}

void Engine::execute(const Operation& operation, const Signature& signature, const Wait& wait) {
  const ProfilerRange range(operation.label);
  const Task task{wait, local_work(operation.device), operation.device.is_host() ? nullptr : staging_.get()};
  if (task.staging != nullptr) bridge()->await_mark(wait);
  context_.recorder->advance(wait.label(), FlightRecorder::State::started);
  const bool collective = is_collective(signature.kind);
  if (collective && context_.diagnostics.check_operations) compare(signature, wait);
  if (collective) begin_collective(signature);

  if (operation.timing && !operation.continues_timing) operation.timing->started = Clock::now();
  std::visit([&](const auto& body) { run(body, task); }, operation.body);
  if (task.staging != nullptr) bridge()->flush(wait);
  if (operation.timing) operation.timing->done = Clock::now();
  context_.recorder->advance(wait.label(), FlightRecorder::State::done);
}

void Engine::run(const op::Compute& compute, const Task& task) {
  task.local.copy(compute.copies.loads, compute.dtype);
  if (compute.run) compute.run(task.local);
  task.local.copy(compute.copies.stores, compute.dtype);
}

void Engine::run(const op::Allreduce& allreduce, const Task& task) {
  if (task.staging == nullptr) {
    allreduce_.run(allreduce.buffers, allreduce, task.wait, allreduce.copies.loads);
  } else {
    task.local.copy(allreduce.copies.loads, allreduce.dtype);
    task.staging->run(allreduce, allreduce_, task.wait);
  }
  task.local.copy(allreduce.copies.stores, allreduce.dtype);
}

void Engine::run(const op::ReduceScatter& scatter, const Task& task) {
  task.local.copy(scatter.copies.loads, scatter.dtype);
  scatter.for_each_type([&](const op::ReduceScatter& part) {
    if (task.staging != nullptr) return task.staging->run(part, shard_exchange_, task.wait);
    shard_exchange_.reduce_scatter(part.buffers, part.partition, part.outputs, part, task.wait);
  });
  task.local.copy(scatter.copies.stores, scatter.dtype);
}

void Engine::run(const op::AllgatherShards& gather, const Task& task) {
  if (task.staging != nullptr) return task.staging->run(gather, shard_exchange_, task.wait);
  shard_exchange_.allgather(gather.buffers, gather.partition, gather.dtype, task.wait);
}

void Engine::barrier(const Wait& wait) {
  if (shm_) shm_->exchange_headers({transport_->tag()}, wait);
  if (!one_host()) transport_->agree_on_max(0, wait);
}

void Engine::run(const op::Norm& norm, const Task& task) {
  const Buffer squares = task.local.sum_squares(norm.inputs);
  double* result = norm.host_result;
  result[0] = task.staging != nullptr ? task.staging->add_up(squares, task.wait) : *static_cast<double*>(squares.data);
  const Buffer total{result, 1, DType::f64};
  allreduce_.run({&total, 1}, {.dtype = DType::f64, .arithmetic = {.deterministic = norm.deterministic}}, task.wait);
  result[0] = std::sqrt(result[0]);
  result[1] = std::isfinite(result[0]) ? 0 : 1;
  if (task.staging == nullptr) return;
  std::copy_n(result, 2, reinterpret_cast<double*>(bridge()->pinned()));
  bridge()->copy(norm.result, bridge()->pinned(), 2 * sizeof(double));
}

// Rounds bound the scratch memory, and keep each message within a transport's `int` counts. The last round is always
// short, even if that makes it empty, so that ranks with different counts get an error and not a timeout.
template <class Visit>
void Engine::for_each_round(const Round& whole, const Task& task, Visit visit) {
  const bool one_block = std::max(whole.read.number, whole.written.number) == 1;
  const std::size_t most = (one_block ? round_bytes_ : block_bytes_) / size_of(whole.dtype);
  Round round = whole;
  std::size_t left = whole.count;
  do {
    round.count = std::min(most, left);
    const Round on_host = task.staging != nullptr ? task.staging->download(round, task.wait) : round;
    visit(on_host);
    if (task.staging != nullptr) task.staging->upload(on_host, round);
    for (Blocks* blocks : {&round.read, &round.written}) {
      if (blocks->number > 0) blocks->first += round.block_bytes();
    }
    left -= round.count;
  } while (round.count == most);
}

void Engine::run_round(const Round& round, std::optional<int> root, const Wait& wait) {
  if (shm_collectives_) return shm_collectives_->run(round, root, transport_->tag(), wait);
  root ? broadcast_by_messages(*transport_, round, *root, wait) : exchange_by_messages(*transport_, round, wait);
}

void Engine::exchange(std::span<const Buffer> inputs, std::size_t blocks, std::span<const Buffer> outputs,
                      const Task& task) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Round whole{Blocks::of(inputs[i], blocks), Blocks::of(outputs[i], ranks()), inputs[i].count / blocks,
                      inputs[i].dtype};
    if (blocks > 1 || !shard_exchange_.has_relays()) {
      for_each_round(whole, task, [&](const Round& round) { run_round(round, std::nullopt, task.wait); });
    } else if (task.staging != nullptr) {
      for_each_round(whole, task, [&](const Round& round) { allgather_by_relays(round, task.wait); });
    } else {
      allgather_by_relays(whole, task.wait);
    }
  }
}

void Engine::allgather_by_relays(const Round& round, const Wait& wait) {
  const auto self = static_cast<std::size_t>(context_.rank);
  convert({round.read.first, round.count, round.dtype}, round.written.at(self), round.dtype);
  const Buffer all{round.written.first, ranks() * round.count, round.dtype};
  shard_exchange_.allgather({&all, 1}, Partition::blocks(), round.dtype, wait);
}

void Engine::send_or_recv(std::span<const Buffer> buffers, int peer, bool sends, const Task& task) {
  for (const Buffer& buffer : buffers) {
    transport_->set_tag(point_to_point_tag(buffer.dtype));
    for_each_round(one_way(buffer, sends), task, [&](const Round& round) {
      sends ? transport_->send(round.read.first, round.block_bytes(), peer)
            : transport_->recv(round.written.first, round.block_bytes(), peer);
      transport_->complete(task.wait);
    });
  }
}

void Engine::run(const op::Broadcast& broadcast, const Task& task) {
  if (broadcast.buffers.size() != 1) return broadcast_coalesced(broadcast, task);
  for_each_round(one_way(broadcast.buffers[0], broadcast.root == context_.rank), task,
                 [&](const Round& round) { run_round(round, broadcast.root, task.wait); });
}

// The buffers are packed, so that there is a message for each round and not for each buffer.
void Engine::broadcast_coalesced(const op::Broadcast& broadcast, const Task& task) {
  if (context_.size == 1) return;
  DeviceStaging* staging = task.staging;
  const bool is_root = broadcast.root == context_.rank;
  buffers_.resize(broadcast.buffers.size());
  std::ranges::transform(broadcast.buffers, buffers_.begin(), as_bytes);
  const std::size_t total = total_count(buffers_);
  Concatenation data(buffers_);
  std::byte* packed = staging != nullptr ? bridge()->pinned() : at_least(scratch_, std::min(round_bytes_, total));
  for (std::size_t begin = 0; begin < total; begin += round_bytes_) {
    const std::size_t count = std::min(round_bytes_, total - begin);
    if (is_root)
      staging != nullptr ? staging->download(data, begin, count, packed)
                         : gather(data, begin, count, packed, DType::u8);
    if (staging != nullptr) bridge()->flush(task.wait);
    run_round(one_way({packed, count, DType::u8}, is_root), broadcast.root, task.wait);
    if (!is_root)
      staging != nullptr ? staging->upload(packed, data, begin, count) : scatter(packed, DType::u8, data, begin, count);
  }
}

std::shared_ptr<void> Engine::allocate(std::size_t size_bytes, const Wait& wait) {
  const auto memory = map_shared(size_bytes, wait);
  if (!memory) return host::allocate(size_bytes);
  allocations_->add(memory, shm_->self());
  return {memory, memory->part(shm_->self())};
}

std::shared_ptr<void> Engine::share(void* address, std::size_t size_bytes, const Wait& wait) {
  const auto memory = map_shared(size_bytes, wait);
  if (!memory) return nullptr;
  memory->move_part(shm_->self(), {static_cast<std::byte*>(address), size_bytes});
  allocations_->add(memory, shm_->self());
  // A failed operation may still hold the memory, but the address must be given back at once.
  return {address, [memory](void* /*address*/) { memory->give_back_address(); }};
}

std::shared_ptr<SharedMemory> Engine::map_shared(std::size_t size_bytes, const Wait& wait) {
  if (!shm_ || !one_host()) return nullptr;
  begin_collective(Signature::of(wait.label().what));
  barrier(wait);
  const std::uint64_t largest = transport_->agree_on_max(size_bytes, wait);
  const std::uint64_t smallest = ~transport_->agree_on_max(~std::uint64_t{size_bytes}, wait);
  if (smallest != largest) wait.fail(fmt::format("ranks asked for sizes from {} to {} bytes", smallest, largest));

  std::error_code error;
  auto memory = SharedMemory::map(*transport_, size_bytes, SharedMemory::Use::caller, wait, error);
  if (!memory && context_.rank == 0) {
    context_.log.warn(
        "the ranks of a host cannot share {} MiB each ({}), so this memory is reduced in chunks, which is slower. {}",
        ceil_div(size_bytes, std::size_t{1} << 20), error.message(), kSharingAdvice);
  }
  return memory;
}

std::unique_ptr<Transport> Engine::split(int color, int key, const Wait& wait) {
  begin_collective(Signature::of(wait.label().what));
  // The transport might spin while it waits for a straggler, and could not name it.
  barrier(wait);
  return transport_->split(color, key, wait);
}

void Engine::abandon() noexcept {
  const bool messages_stopped = transport_->abandon();
  if (!messages_stopped || (staging_ && !bridge()->drain())) context_.failure->mark_memory_at_risk();
}

}  // namespace gradsync::detail::host
