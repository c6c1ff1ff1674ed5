// The public `Reducer`. It passes the calls of a pass to the `StepRunner`, and answers the rest from the other parts.
#include <gradsync/reducer.hpp>

#include "comm/base/reject.hpp"
#include "comm/device/current_stream.hpp"
#include "reducer/reducer_core.hpp"
#include "reducer/reduction/shard_gather.hpp"

namespace gradsync {
namespace {

/// A hook calls this directly, because a call of the exported `Reducer::core` cannot be inlined.
[[gnu::always_inline]] inline detail::ReducerCore& usable(const std::shared_ptr<detail::ReducerCore>& core) {
  if (!core) [[unlikely]]
    detail::reject("this Reducer has been moved from");
  core->runner.require_own("Reducer");
  return *core;
}

/// The caller must hold the runner's lock.
detail::ShardGather shard_gather(const char* call, const detail::ReducerCore& parts, BufferList parameters,
                                 const StreamOptions& options) {
  // During a pass, the allgather's position among the buckets would depend on when each rank's hooks fire.
  if (parts.runner.in_pass()) detail::reject("{}: a pass is running; call `finish` first", call);
  return {call,       parts.backend, parts.table, parts.options.sharded ? &parts.store.shards() : nullptr,
          parameters, options.stream};
}

}  // namespace

Reducer::Reducer(const ProcessGroup& group, std::vector<Parameter> parameters, const ReducerOptions& options)
    : Reducer(detail::ReducerAccess::make(group, std::move(parameters), options, {})) {}
Reducer::Reducer(std::shared_ptr<detail::ReducerCore> core) : core_(std::move(core)) {
  if (core_) core_->owner = this;
}
Reducer::~Reducer() = default;
Reducer::Reducer(Reducer&& other) noexcept : Reducer(std::move(other.core_)) {}
Reducer& Reducer::operator=(Reducer&& other) noexcept {
  core_ = std::move(other.core_);
  if (core_) core_->owner = this;
  return *this;
}

detail::ReducerCore& Reducer::core() const { return usable(core_); }

void Reducer::begin(const PassOptions& options) { core().runner.begin(options); }
[[gnu::hot]] void Reducer::mark_ready(ParameterId id, const HookOptions& options) {
  usable(core_).runner.mark_ready(id, options);
}
void Reducer::mark_unused(ParameterId id) { core().runner.mark_unused(id); }
std::optional<ReducedBucket> Reducer::next_bucket(const StreamOptions& options) {
  return core().runner.next_bucket(options);
}
Step Reducer::finish(const StreamOptions& options) { return {core_, core().runner.finish(options)}; }
Step Reducer::abandon(const StreamOptions& options) { return {core_, core().runner.abandon(options)}; }
void Reducer::cancel() { core().runner.cancel(); }
Plan Reducer::plan() const { return core().runner.plan(); }

std::optional<Step> Reducer::join(const StreamOptions& options) {
  const auto pass = core().runner.join(options);
  return pass ? std::optional(Step(core_, *pass)) : std::nullopt;
}

void Reducer::zero_gradients(const StreamOptions& options) {
  detail::ReducerCore& parts = core();
  const auto lock = parts.is_updating ? parts.runner.lock() : parts.runner.lock_or_throw();
  if (parts.options.storage == Storage::staged)
    detail::reject("zero_gradients: with Storage::staged the caller holds the gradients");
  if (parts.runner.in_pass() && (parts.runner.window().any_fired_in_pass() || parts.runner.result().last != 0)) {
    detail::reject("zero_gradients: this pass has begun to mark gradients; call `finish` or `cancel` first");
  }
  if (parts.collectives.sparse) parts.collectives.sparse->clear();
  const detail::Context& context = parts.backend->context();
  const Stream stream = detail::stream_or_current(options.stream, context.device);
  context.or_fail([&] {
    for (const auto& [dtype, segments] : parts.store.zeroing())
      parts.backend->local_work().copy_on(stream, segments, dtype);
  });
}

Work Reducer::allgather_shards(BufferList parameters, const StreamOptions& options) {
  const auto lock = core().runner.lock_or_throw();
  return shard_gather("allgather_shards", core(), parameters, options).all_at_once();
}

std::vector<Work> Reducer::allgather_in_forward_order(BufferList parameters, const StreamOptions& options) {
  const auto lock = core().runner.lock_or_throw();
  return shard_gather("allgather_in_forward_order", core(), parameters, options).in_parts();
}

// The remaining functions return values that never change, so they take no lock.

Gradient Reducer::gradient(ParameterId id) const {
  const detail::ReducerCore& parts = core();
  parts.table.check_dense("gradient", id);
  if (parts.options.storage == Storage::staged) {
    detail::reject(
        "gradient: with Storage::staged the caller holds the gradients; `Step::gradient` says where a result is");
  }
  return parts.store.buffer_of(id);
}

Allocation Reducer::arena() const {
  if (core().options.storage == Storage::inplace)
    detail::reject("arena: with Storage::inplace the caller holds the gradients");
  return core().store.arena();
}

Allocation Reducer::sparse_arena(ParameterId id) const {
  core().table.check_sparse("sparse_arena", id);
  return core().collectives.sparse->table(id).arena();
}

Shard Reducer::shard(ParameterId id, std::optional<int> rank) const {
  const detail::ReducerCore& parts = core();
  const detail::Context& context = parts.backend->context();
  parts.table.check_id("shard", id);
  const int owner = rank.value_or(context.rank);
  if (owner < 0 || owner >= context.size)
    detail::reject("shard: there is no rank {} in a group of {}", owner, context.size);
  return parts.table.is_sparse(id) ? Shard{0, element_count(parts.table[id])}
                                   : parts.store.shards().received(id, owner);
}

Allocation Reducer::norm_buffer() const {
  if (!core().collectives.norm) detail::reject("norm_buffer: it needs ReducerOptions::compute_norm");
  return core().collectives.norm->buffer();
}

Allocation Reducer::skip_flag() const { return core().collectives.guard.skip_flag(); }

}  // namespace gradsync
