#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "reducer/buckets/bucket_queue.hpp"
#include "reducer/buckets/bucket_rebuilder.hpp"
#include "reducer/buckets/setup_check.hpp"
#include "reducer/observe/trace_recorder.hpp"
#include "reducer/reduction/dense_reduction.hpp"
#include "reducer/step/gradient_norm.hpp"
#include "reducer/step/step_agreement.hpp"
#include "reducer/step/step_guard.hpp"
#include "reducer/step/used_map.hpp"

namespace gradsync::detail {

/// The course of a Reducer's passes. The public handles lock `mutex` around every call.
class ReducerCore {
 public:
  ReducerCore(Backend& parent, std::vector<Parameter> parameters, ReducerOptions options);
  ~ReducerCore();
  ReducerCore(const ReducerCore&) = delete;
  ReducerCore& operator=(const ReducerCore&) = delete;

  // For `Reducer`.
  [[nodiscard]] Gradient gradient(ParameterId id) const;
  [[nodiscard]] Allocation arena() const;
  [[nodiscard]] Shard shard(ParameterId id, std::optional<int> rank) const;
  [[nodiscard]] Allocation norm_buffer() const;
  [[nodiscard]] Allocation skip_flag() const { return guard_.skip_flag(); }
  Work allgather_shards(BufferList parameters, const StreamOptions& options);
  void zero_gradients(const StreamOptions& options);
  void begin(const PassOptions& options);
  void mark_ready(ParameterId id, const HookOptions& options);
  void mark_unused(ParameterId id);
  void finish(const StreamOptions& options);
  void abandon(const StreamOptions& options);
  /// Returns false if all ranks have joined.
  bool join(const StreamOptions& options);
  void cancel();
  const Plan& plan();

  // For `Step`.
  /// Changes whenever the last pass's outcome stops being valid.
  [[nodiscard]] std::uint64_t pass_number() const { return pass_number_; }
  bool reduced();
  std::int64_t number();
  double total_weight();
  bool used(ParameterId id);
  [[nodiscard]] Gradient result(ParameterId id) const;
  void synchronize();
  [[nodiscard]] std::size_t collectives() const { return pass_.collectives; }
  StepStatistics statistics(const char* call);
  GradientNorm norm();

  std::mutex mutex;
  /// The nodes of distributed autograd that feed the gradients, by parameter. Empty unless that is used.
  std::vector<std::shared_ptr<void>> leaves;

 private:
  enum class Phase : std::uint8_t { between_windows, between_passes, in_pass };

  struct Pass {
    bool sync = false;
    Stream stream{};
    /// Into a CUDA graph.
    bool captured = false;
    /// Its plan is the final one.
    bool steady = false;
    /// Whether a bucket is launched as soon as it is full.
    bool overlap = false;
    /// On one rank a bucket may have nothing to submit.
    bool last_bucket_submitted = false;
    Clock::time_point began{};
    /// The last operation submitted.
    Ticket ticket = 0;
    /// The group's count at `begin`, and from `finish` on the difference.
    std::uint64_t collectives = 0;
    /// `Backend::others_collectives` at `begin`.
    std::uint64_t others_collectives = 0;
    StepAgreement::Claim claim{};
    bool abandoned = false;
    /// This rank's guess, for as long as `undecided`.
    StepAgreement::Outcome outcome{};
    bool undecided = false;
    /// What `stopwatch_` has said so far: `begin`, the call of `finish`, and its end.
    std::array<double, 3> laps_us{};
    std::size_t laps = 0;
  };

  struct Stamps {
    BucketTiming sizes{};
    Clock::time_point ready{};
    Clock::time_point launched{};
    std::shared_ptr<Timing> timing{};
  };

  [[nodiscard]] const Context& context() const { return backend_->context(); }
  void check_group(bool ask_others) const;
  void require_pass(const char* call) const;
  void require_agreement(const char* call) const;
  void fail(std::string_view cause) const;

  void adopt(Plan plan);
  void prepare(Label label);
  [[nodiscard]] bool overlap_is_at_risk() const;
  void note_interleaving();
  void await_last_token();
  void check_options(const PassOptions& options) const;
  /// Whether a pass on `stream` is captured. Rejects one that cannot be.
  [[nodiscard]] bool check_capture(bool sync, Stream stream) const;
  void require_same_capture(const char* call, Stream stream) const;
  void start_pass(bool sync, std::optional<Stream> named, const StepAgreement::Claim& claim);

  void fail_firing(ParameterId id, Window::Firing firing) const;
  void settle(ParameterId id);
  void launch_full_buckets();
  void check_nothing_missing() const;
  [[nodiscard]] Contribution contribution() const;
  void open_agreement();
  void reduce_the_rest();
  void submit_empty_operation();
  void end_accumulation(Stream stream);
  void end_step(Stream stream);
  const StepAgreement::Outcome& outcome();
  Progress progress();

  ParameterTable table_;
  ReducerOptions options_;
  std::shared_ptr<Backend> backend_;
  // Copied out of the context, to save each hook some cache misses.
  Failure& failure_ = *context().failure;
  bool on_device_ = !context().device.is_host();
  SetupCheck same_model_;
  GradientStore gradients_;
  BucketRebuilder planner_;
  std::optional<UsedMap> used_map_;
  std::unique_ptr<StepAgreement> agreement_;
  std::optional<NormReduction> norm_;
  StepGuard guard_;
  /// With `record_timings`.
  std::unique_ptr<Stopwatch> stopwatch_;
  /// Null unless a trace is recorded.
  std::unique_ptr<TraceRecorder> recorder_;

  Window window_;
  BucketQueue queue_;
  std::vector<BucketAllreduce> buckets_;

  Phase phase_ = Phase::between_windows;
  Pass pass_;
  /// A step has run with the final plan.
  bool warmed_up_ = false;
  /// `Backend::prepare` has seen the present buckets.
  bool prepared_ = false;
  /// Whether the group has been given other operations during a step. Not known until one has been played.
  std::optional<bool> interleaved_;
  /// Of the last step outside a graph, if it ended with a token.
  Ticket last_token_ = 0;
  std::vector<Stamps> stamps_;
  std::uint64_t pass_number_ = 0;
  /// The number of the step that is running, or else of the next.
  std::int64_t step_ = 0;
};

struct ReducerAccess {
  /// Null if it has been moved from.
  static const std::shared_ptr<ReducerCore>& core(const Reducer& reducer) { return reducer.core_; }
};

}  // namespace gradsync::detail
