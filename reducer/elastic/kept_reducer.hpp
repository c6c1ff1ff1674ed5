#pragma once

#include <memory>
#include <optional>

#include "comm/base/hash.hpp"
#include "comm/base/reject.hpp"
#include "comm/device/current_stream.hpp"
#include "reducer/reducer_core.hpp"

namespace gradsync::detail {

/// What a Reducer has learnt by the end of a step, and so what its counterpart in a newcomer must be told.
struct ReducerProgress {
  std::int64_t step = 0;
  /// The parameters of each bucket, once the plan is final.
  std::vector<std::vector<ParameterId>> plan{};
};

/// A Reducer of an elastic job. It moves to a new group by getting a new core, around the memory of the old one.
class KeptReducer {
 public:
  explicit KeptReducer(const std::shared_ptr<ReducerCore>& core) : core_(core) {
    if (core->given.sharded)
      reject("keep: a sharded optimiser's state dies with its rank, so an elastic job cannot have `sharded`");
    if (core->given.bucket_results)
      reject("keep: with `bucket_results` a failure can leave half a step applied, so an elastic job cannot have it");
  }

  /// Returns the present core, or null if the Reducer has been destroyed.
  [[nodiscard]] std::shared_ptr<ReducerCore> core() const { return core_.lock(); }

  [[nodiscard]] std::uint64_t fingerprint() const {
    const auto now = core();
    return now ? setup_digest(now->table, now->given) : 0;
  }

  /// Call this between steps. It may wait for the last step's operations.
  void update(ReducerProgress& progress) const {
    const auto now = core();
    if (!now) return;
    progress.step = now->runner.next_step();
    if (!progress.plan.empty() || now->options.plan) return;
    const Plan plan = now->runner.plan();
    if (!now->rebuilder.is_final()) return;
    for (const Bucket& bucket : plan.buckets) progress.plan.push_back(bucket.parameters);
  }

  [[nodiscard]] LastingMemory memory() const {
    const auto now = core();
    if (!now) return {};
    const auto& norm = now->collectives.norm;
    return {now->store.arena(), norm ? norm->buffer() : Allocation(), now->collectives.guard.skip_flag()};
  }

  /// Waits until nothing of its failed group touches its memory, and takes the arena out of that group's reach.
  void leave_group() const {
    const auto now = core();
    if (!now) return;
    now->backend->quiesce(Backend::Releasing::no);
    now->store.stop_sharing();
  }

  /// Collective. Returns the old core, which may take a while to destroy.
  std::shared_ptr<void> move_to(const ProcessGroup& group, const ReducerProgress& progress) {
    const auto old = core();
    if (!old) return nullptr;
    ReducerOptions options = old->given;
    for (const auto& parameters : progress.plan)
      (options.plan ? *options.plan : options.plan.emplace()).buckets.push_back({parameters});
    if (!options.plan_file.empty()) {
      options.plan = old->options.plan;
      options.plan_file.clear();
    }
    const LastingMemory memory = this->memory();
    auto moved = std::make_shared<ReducerCore>(Access::backend(group), old->table.parameters(), options,
                                               MakeReduction(), memory);
    moved->given = old->given;
    moved->runner.continue_at(progress.step);
    for (const Allocation& part : {memory.arena, memory.norm, memory.skip_flag}) {
      const Segment zeros{nullptr, part.data(), part.size_bytes()};
      moved->backend->local_work().copy_on(current_stream(group.device()), {&zeros, 1}, DType::u8);
    }
    core_ = moved;
    ReducerAccess::replace(*old, std::move(moved));
    return old;
  }

 private:
  std::weak_ptr<ReducerCore> core_;
};

}  // namespace gradsync::detail
