#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "reducer/buckets/bucket_queue.hpp"
#include "reducer/buckets/bucket_rebuilder.hpp"
#include "reducer/reduction/hook_reduction.hpp"
#include "reducer/step/partial_step_notice.hpp"
#include "reducer/step/step_collectives.hpp"
#include "reducer/step/step_observer.hpp"

namespace gradsync::detail {

/// What a pass has submitted, and how it came out. Anybody can wait for its tickets, without the Reducer's mutex.
struct StepResult {
  /// False if the pass only accumulated.
  bool sync = false;
  /// For each bucket of the plan: the last operation of its reduction, or 0 if there was none. Without
  /// `bucket_results`, on a backend that `needs_step_token`, a bucket's result can be used only after `last`.
  std::vector<Ticket> buckets{};
  /// The pass's last operation, or 0.
  Ticket last = 0;
  std::uint64_t collectives = 0;
  StepAgreement::Outcome outcome{};
  /// Whether `outcome` holds only this rank's values, because the step agreement has not been read yet.
  bool outcome_pending = false;
};

/// Decides when a Reducer's buckets are launched. It counts the hooks of a pass, hands each full bucket to the
/// `BucketReduction` in plan order, and ends a step with the `StepCollectives`.
///
/// Every method is thread-safe, or takes the `Lock` that `lock` returns. Launches happen under that lock, which fixes
/// their order. Waits never do: a call that must wait releases the mutex, and keeps other calls from changing the pass
/// until it is back.
class StepRunner : public Inheritable {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// All of these must outlive the runner. Null observers are ignored.
  struct Parts {
    Backend& backend;
    const ParameterTable& table;
    const ReducerOptions& options;
    const GradientStore& store;
    BucketRebuilder& rebuilder;
    StepCollectives& collectives;
    BucketReduction& reduction;
    std::vector<StepObserver*> observers;
  };

  /// Collective.
  explicit StepRunner(Parts parts);
  /// Waits for what is in flight.
  ~StepRunner();

  // These are the `Reducer`'s calls of the same names. Those that end a pass return its number.

  void begin(const PassOptions& options);
  void mark_ready(ParameterId id, const HookOptions& options);
  void mark_unused(ParameterId id);
  std::optional<ReducedBucket> next_bucket(const StreamOptions& options);
  std::uint64_t finish(const StreamOptions& options);
  std::uint64_t abandon(const StreamOptions& options);
  std::optional<std::uint64_t> join(const StreamOptions& options);
  void cancel();
  Plan plan();

  /// Waits for the last pass's operations, and returns the number of the next step.
  std::int64_t next_step();
  /// Numbers the steps from `step` on. Call it before the first.
  void continue_at(std::int64_t step) { step_ = step; }

  [[nodiscard]] Lock lock() {
    if (has_comm_hook_) [[unlikely]]
      HookReduction::reject_inside_hook();
    Lock lock(mutex_);
    while (waiting_) [[unlikely]]
      done_waiting_.wait(lock);
    return lock;
  }
  /// Like `lock`, but if the group has failed it throws that error, once the backend no longer uses the gradients.
  [[nodiscard, gnu::always_inline]] Lock lock_or_throw() {
    Lock held = lock();
    if (failure_.happened()) [[unlikely]]
      throw_failure(held);
    return held;
  }

  // These need the lock.

  /// Runs `wait` with the mutex released. Meanwhile `lock()` does not return on other threads.
  template <class Call>
  auto without_lock(Lock& lock, Call wait) {
    const auto resume = [this](Lock* released) {
      released->lock();
      waiting_ = false;
      done_waiting_.notify_all();
    };
    waiting_ = true;
    lock.unlock();
    const std::unique_ptr<Lock, decltype(resume)> at_exit(&lock, resume);
    return wait();
  }
  [[nodiscard]] bool in_pass() const { return phase_ >= Phase::in_backward; }
  [[nodiscard]] const Window& window() const { return window_; }
  /// Changes whenever the last result stops being valid.
  [[nodiscard]] std::uint64_t pass_number() const { return pass_number_; }
  /// Returns the result of the running pass, or else of the last one.
  [[nodiscard]] const StepResult& result() const { return result_; }
  /// Reads the step agreement into the result, unless that has been done. It may wait for the other ranks.
  void read_outcome(Lock& lock);

 private:
  enum class Phase : std::uint8_t { between_windows, between_passes, in_backward, after_backward };

  struct Pass {
    Stream stream{};
    /// Whether the pass is being captured into a CUDA graph.
    bool captured = false;
    /// Whether a bucket is launched as soon as it is full.
    bool overlap = false;
    bool has_final_plan = false;
    bool abandoned = false;
    StepAgreement::RankInput input{};
    /// What the methods of these names returned at `begin`.
    std::uint64_t own_collectives = 0;
    std::uint64_t others_collectives = 0;
    /// How many buckets `next_bucket` has handed out.
    std::size_t buckets_taken = 0;
  };

  [[nodiscard]] const Context& context() const { return parts_.backend.context(); }
  [[nodiscard]] Contribution contribution() const { return {pass_.input.weight, pass_.abandoned}; }
  /// Runs `call`, and fails the group with whatever it throws.
  template <class Call>
  void or_fail(Lock& lock, Call call);
  [[noreturn]] void throw_failure(Lock& lock);
  /// Records a failure for which this rank is to blame.
  void fail(std::string_view cause) const;
  void require_pass(const char* call) const;
  void require_backward(const char* call) const;
  void require_agreement(const char* call) const;
  void check_stream(const char* call, Stream stream) const;

  void set_plan(Plan plan);
  void update_plan(Lock& lock);
  void warm_up(Label label);
  [[nodiscard]] bool overlap_is_at_risk() const;
  void note_interleaving();

  void start_pass(Lock& lock, bool sync, std::optional<Stream> named, const StepAgreement::RankInput& input);
  void check_hook(ParameterId id, const HookOptions& options) const;
  [[noreturn]] void fail_hook(Lock& lock, ParameterId id, Window::HookResult hook);
  /// Counts `id` as complete in this pass, and launches the buckets that are then due.
  [[gnu::always_inline]] void add_to_bucket(Lock& lock, ParameterId id) {
    if (const auto full = result_.sync ? queue_.fill(id) : std::nullopt) bucket_is_full(lock, *full);
  }
  void bucket_is_full(Lock& lock, std::size_t index);
  BucketLaunch describe_bucket(std::size_t index, const Contribution& contribution);
  void launch_full_buckets();
  /// Makes the bucket that has just been launched one that can be waited for by itself.
  void seal_bucket(const BucketLaunch& bucket);
  void send_weight_once();
  void check_nothing_missing(Lock& lock);
  void submit_empty_operation();
  /// Returns where the result of a dense parameter is, or the values of a sparse one's.
  [[nodiscard]] Buffer result_of(ParameterId id) const;
  [[nodiscard]] std::uint64_t own_collectives() const {
    return parts_.backend.collectives() - parts_.reduction.user_collectives();
  }
  void reduce_sparse_rows(Lock& lock);
  void submit_after_buckets();
  void end_backward(Lock& lock);
  /// Waits for the first bucket if there is step agreement.
  [[nodiscard]] bool all_weights_are_zero() const;
  void end_pass(Lock& lock, Stream stream);
  void end_accumulation(Stream stream);
  void end_step(Lock& lock, Stream stream);
  /// Tells the ranks that are waiting for this one what it is doing.
  Progress progress();

  // What every hook touches comes first, to save it cache misses.
  std::mutex mutex_;
  bool waiting_ = false;
  Phase phase_ = Phase::between_windows;
  bool on_device_;
  /// Whether hooks carry a gradient or rows, so that each must be checked.
  bool checks_hooks_;
  bool has_comm_hook_;
  Failure& failure_;
  Parts parts_;
  Window window_;
  BucketQueue queue_;
  Pass pass_;
  StepResult result_;

  std::condition_variable done_waiting_;
  std::shared_ptr<PartialStepNotice> partial_step_ = std::make_shared<PartialStepNotice>();
  /// The copies of the bucket that is being launched.
  Copies copies_;
  /// Whether `Backend::warm_up` has seen the present plan, and whether a step has run with the final one.
  bool warmed_up_ = false;
  bool ran_final_plan_ = false;
  /// Whether the user issues other collectives during a step. This is not known until a step has run.
  std::optional<bool> interleaved_;
  /// The token of the last uncaptured step. Data that the step sent to the host can be trusted only once this is done.
  Ticket last_token_ = 0;
  std::uint64_t pass_number_ = 0;
  /// The number of the step that is running, or else of the next.
  std::int64_t step_ = 0;
};

}  // namespace gradsync::detail
