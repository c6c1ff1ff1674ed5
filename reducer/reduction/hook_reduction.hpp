#pragma once

#include "reducer/reduction/bucket_reduction.hpp"

namespace gradsync::detail {

/// Reduces buckets with the user's `CommHook`, which is plain code that computes, issues an operation and waits for it.
///
/// Where a wait only orders a stream, as on NCCL, the hook runs in `launch`, with the backend's own stream as the
/// current one. Where a wait blocks the host, the whole hook is one `op::Compute`, so it blocks the backend's thread
/// and not backward. Its operations then go to a duplicate of the backend, since the first is busy running the hook.
class HookReduction final : public BucketReduction {
 public:
  /// Collective. The arguments must outlive it.
  HookReduction(Backend& backend, const GradientStore& store, const ReducerOptions& options);

  void set_plan(const Plan& plan) override;
  Ticket launch(const BucketLaunch& bucket) override;
  [[nodiscard]] std::uint64_t user_collectives() const override { return user_collectives_; }
  [[nodiscard]] std::size_t wire_bytes(std::size_t index) const override;

  /// Rejects a call of the Reducer from its own hook, where it would wait for the hook to end.
  static void reject_inside_hook();

 private:
  /// All that a running hook uses. A thread that is stuck in the hook keeps it alive after the Reducer is gone.
  struct Caller;
  struct HookedBucket;

  /// Returns the work ahead of the hook: the loads, and the scaling by this rank's weight.
  [[nodiscard]] op::Compute preparation(const BucketLaunch& bucket) const;

  Backend& backend_;
  const GradientStore& store_;
  const ReducerOptions& options_;
  bool waits_block_;
  std::shared_ptr<const Caller> caller_;
  std::vector<std::shared_ptr<HookedBucket>> buckets_;
  std::uint64_t user_collectives_ = 0;
};

}  // namespace gradsync::detail
