#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/parameter.hpp>
#include <gradsync/process_group.hpp>

namespace gradsync {

namespace detail {
class ReducerCore;
struct ReducerAccess;
}  // namespace detail

/// Who holds the gradients.
enum class Storage : std::uint8_t {
  /// The Reducer, in the memory that the backend reduces fastest. See `Reducer::gradient`.
  views,
  /// The caller, at fixed addresses. See `Parameter::gradient`.
  inplace,
  /// The caller, anywhere; the Reducer reduces a copy. See `HookOptions::gradient`.
  staged,
};

/// "views", "inplace" or "staged".
GRADSYNC_API std::string_view name_of(Storage storage);

/// The same on all ranks, except for `record_timings` and `trace_folder`.
struct ReducerOptions {
  Storage storage = Storage::views;
  /// Lets a rank leave gradients out of a step, at the price of one more small collective in every step.
  bool find_unused_parameters = false;
  /// A gradient that this rank did not use contributes what its memory holds, instead of zeros. Not with `staged`.
  bool send_unused_contents = false;
  /// `mean` or `sum`.
  ReduceOp op = ReduceOp::mean;
  /// Gives the reference bits on every backend, for any plan and any layout of ranks over hosts.
  bool deterministic = false;
  /// False launches every bucket at `finish`. On NCCL, where buckets share one order with the group's other
  /// collectives, that is needed if ranks would otherwise interleave them differently.
  bool overlap = true;
  /// With `staged`: false leaves the results in the Reducer's copy.
  bool copy_back = true;
  /// A bucket closes with the gradient that takes it to its limit. Each type's first bucket is small, to leave early.
  std::size_t first_bucket_bytes = std::size_t{1} << 20;
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// Used as it is, and never replanned.
  std::optional<Plan> plan{};
  /// Enables `Step::timings` and `Step::statistics`. On NCCL it records two timed events for each bucket.
  bool record_timings = false;
  /// Lets each rank bring a step number and a weight to a synchronised pass, `abandon` it, or `join` the others when it
  /// has no more data. It costs two small collectives in every step.
  bool step_agreement = false;
  /// Each rank receives only its `Reducer::shard` of each result, as in ZeRO. The rest of a gradient is undefined.
  bool sharded = false;
  /// `bf16` or `f16`: f32 gradients travel as that type. `f32`: bf16 gradients are summed as f32, as f16 ones always
  /// are. Gradients of other types are unaffected, as is a single rank.
  std::optional<DType> wire_dtype{};
  /// Enables `Step::norm` and `Reducer::norm_buffer`. Each rank reads its share of the results once more, and one
  /// small collective follows.
  bool compute_norm = false;
  /// Makes this rank record a trace in a new file in this folder. If it is empty, GRADSYNC_TRACES says.
  std::string trace_folder{};
  /// In place of `plan`: a file from `gradsync tune`, which every rank reads. See `read_plan`.
  std::string plan_file{};
};

struct PassOptions {
  /// False only accumulates: nothing is sent, and what was used is remembered until the next synchronised pass.
  bool sync = true;
  /// Takes the place of the current stream as the stream of this pass's hooks.
  std::optional<Stream> stream{};

  // These two need `step_agreement` and a synchronised pass.

  /// The caller's step number, from 0 to 2^53 - 1. The group fails if the ranks' differ. The default is one more than
  /// the last.
  std::optional<std::int64_t> step{};
  /// This rank's weight for the whole window, such as its number of tokens, from 0 to 2^64. The mean becomes
  /// sum(weight * gradient) / sum(weight). With weight 0 no hook need fire, and zeros are sent.
  double weight = 1;
};

struct HookOptions {
  /// With `staged`, and only then: where the gradient is. The last one given before a reduction counts, and it must
  /// stay alive until that pass's `finish` (on a device, until the stream of `finish` gets there).
  std::optional<Gradient> gradient{};
  /// The stream that writes the gradient, if not that of the pass.
  std::optional<Stream> stream{};
};

/// One bucket's course, in microseconds since `begin`.
struct BucketTiming {
  std::size_t size_bytes = 0;
  /// Its last gradient was marked.
  double ready_us = 0;
  /// It was handed to the backend, which happens in plan order.
  double launched_us = 0;
  /// The backend turned to it. From here on it may still have waited for other ranks.
  double started_us = 0;
  double done_us = 0;
  /// `size_bytes` in the wire type.
  std::size_t wire_bytes = 0;
};

/// A pass on this rank. On a GPU, `backward_us` and `exposed_us` are the device's times.
struct StepStatistics {
  /// From `begin` until `finish` was called.
  double backward_us = 0;
  /// From then until the results were there: the part of the communication that backward did not hide.
  double exposed_us = 0;
  /// These three are sums over the buckets, the first of the time from `started_us` to `done_us`.
  double communication_us = 0;
  std::size_t gradient_bytes = 0;
  std::size_t wire_bytes = 0;
  std::vector<BucketTiming> buckets{};
};

/// Of all reduced gradients together. It has the same bits on all ranks.
struct GradientNorm {
  /// The Euclidean norm, formed in f64.
  double value = 0;
  /// False if any element is Inf or NaN, or if the squares of f64 gradients overflow.
  bool finite = true;
};

/// `count` elements of a parameter, from number `begin` on.
struct Shard {
  std::size_t begin = 0;
  std::size_t count = 0;
};

/// The outcome of a pass. It is valid until its Reducer's next `begin` or `cancel`, and throws `UsageError` after that.
class GRADSYNC_API Step {
 public:
  // With `step_agreement` on a GPU, the first four wait for the device.

  /// False after a pass that only accumulated; the other answers are then this rank's own. False too, on all ranks,
  /// for a step that is to be skipped: a rank abandoned it, or all weights were 0. The gradients are then undefined.
  [[nodiscard]] bool reduced() const;
  /// The step's number: the one agreed on, or else the count of synchronised passes before it.
  [[nodiscard]] std::int64_t number() const;
  /// The sum of the ranks' weights, which is their number without `step_agreement`. 0 if the pass only accumulated.
  [[nodiscard]] double total_weight() const;
  /// Whether any rank used the parameter since the previous reduction; never in a skipped step. An optimiser should
  /// skip it otherwise. On a GPU this may wait for the device, but not if this rank used it.
  [[nodiscard]] bool used(ParameterId id) const;
  /// Where the result is. With `staged` that is the Reducer's copy, unless it was copied back.
  [[nodiscard]] Gradient gradient(ParameterId id) const;

  /// Blocks the host until the gradients are reduced, and throws `GroupError` if they never will be. Only NCCL needs
  /// it: there, a failure after `finish` has returned otherwise shows at the next call.
  void synchronize() const;

  /// How many collectives the Reducer's group counted for this pass.
  [[nodiscard]] std::size_t collectives() const;
  /// In launch order. Needs `record_timings`, and synchronises.
  [[nodiscard]] std::vector<BucketTiming> timings() const;
  /// Likewise.
  [[nodiscard]] StepStatistics statistics() const;
  /// Needs `compute_norm` and a step that was `reduced`. On a GPU it waits for the device; see `Reducer::norm_buffer`.
  [[nodiscard]] GradientNorm norm() const;

 private:
  friend class Reducer;
  Step(std::weak_ptr<detail::ReducerCore> core, std::uint64_t pass);
  [[nodiscard]] std::shared_ptr<detail::ReducerCore> core(const char* call) const;

  std::weak_ptr<detail::ReducerCore> core_;
  std::uint64_t pass_;
};

/// Averages gradients across the ranks of a group while the backward pass is still running.
///
/// A *pass* runs from `begin` to `finish`. A *window* is a synchronised pass with the accumulating passes before it.
/// All ranks must make the same number of synchronised passes. Every method is thread-safe.
///
/// A call that is out of turn or has a bad argument throws `UsageError` and changes nothing. Whatever could make the
/// result wrong (a gradient marked too often, or not at all) fails the group, and throws `GroupError` as every later
/// call will.
class GRADSYNC_API Reducer final {
 public:
  /// Collective and blocking. `parameters` are in registration order, roughly that of the forward pass. The ranks
  /// compare them and their options, and all fail with the first difference. On NCCL the buckets share the group's
  /// communicator and its order of collectives. Throws `FileError` if the plan file cannot be used, or a trace cannot
  /// be recorded.
  Reducer(const ProcessGroup& group, std::vector<Parameter> parameters, const ReducerOptions& options = {});
  /// Waits for what is in flight. In the middle of a pass it cancels first. If an exception is what destroys it, the
  /// group fails, so that no rank waits for this one.
  ~Reducer();
  Reducer(Reducer&& other) noexcept;
  Reducer& operator=(Reducer&& other) noexcept;

  /// Where backward writes the gradient; the address never changes. With `views` it starts as zeros and is aligned to
  /// 256 bytes. Not with `staged`.
  [[nodiscard]] Gradient gradient(ParameterId id) const;
  /// The memory that holds all gradients, with zeros between them. A copy keeps it alive after the Reducer is gone.
  /// With `staged` it is the Reducer's copy. Not with `inplace`.
  [[nodiscard]] Allocation arena() const;
  /// Zeroes all gradients, on the current stream for device memory. Not with `staged`, and not between the first hook
  /// of a pass and its `finish`.
  void zero_gradients(const StreamOptions& options = {});

  void begin(const PassOptions& options = {});
  /// The hook: says that backward has written the gradient, or has put that on the stream. After a synchronised pass's
  /// last hook for it, the memory is the Reducer's until `finish`.
  void mark_ready(ParameterId id, const HookOptions& options = {});
  /// Says that no hook will fire for `id` in this pass, so that its bucket need not wait for `finish`. It needs
  /// `find_unused_parameters`.
  void mark_unused(ParameterId id);
  /// Launches the remaining buckets, and makes the results safe to use: on the host for host memory, and on the
  /// current stream for device memory. NCCL does so without blocking the host.
  Step finish(const StreamOptions& options = {});
  /// Drops the window; the gradients' contents are left to the caller. Once a bucket has left, other ranks depend on
  /// this step, so the group fails instead. It does not throw for that, and is safe in an exception handler.
  void cancel();

  // These two need `step_agreement`.

  /// Gives up on the window, say for lack of memory, and makes all ranks skip its step. It takes the place of the
  /// synchronised pass's `finish`, and may be called at any point before that, even before `begin`.
  Step abandon(const StreamOptions& options = {});
  /// For a rank with no more data, between windows: takes part in the others' next step with weight 0, and returns its
  /// result. Returns nothing once all ranks have joined. So every rank ends with `while (auto step = reducer.join())`.
  /// The gradients then hold that result, so zero them afterwards as after any step.
  std::optional<Step> join(const StreamOptions& options = {});

  /// The elements of a parameter whose result `rank`, or this rank, receives. They never change. A shard may be empty,
  /// and without `sharded` it is the whole parameter.
  [[nodiscard]] Shard shard(ParameterId id, std::optional<int> rank = {}) const;
  /// Collective, between passes. Gives all ranks each other's shards of `parameters`, in place. There is one buffer for
  /// each parameter, with as many elements but of any type, or with none to leave it out. They lie on the group's
  /// device. Without `sharded` nothing is sent.
  Work allgather_shards(BufferList parameters, const StreamOptions& options = {});

  /// Two f64 on the group's device, at a fixed address: the norm, and then 1 if it is not finite or `skip_flag` is set,
  /// and else 0. `finish` makes them safe to use along with the gradients, so kernels can clip and skip with no wait on
  /// the host. Needs `compute_norm`.
  [[nodiscard]] Allocation norm_buffer() const;
  /// One f32 on the group's device, at a fixed address, which `finish` makes safe to use. It is 0 until a step is lost
  /// after its `finish` has returned, as can happen on NCCL, and 1 from then on. That step's gradients are zeros. An
  /// optimiser that is already on the stream must do nothing while it is set, or momentum and weight decay would still
  /// move the weights.
  [[nodiscard]] Allocation skip_flag() const;

  /// The plan of the next synchronised pass, or of the one that is running.
  [[nodiscard]] Plan plan() const;

 private:
  friend detail::ReducerAccess;
  [[nodiscard]] detail::ReducerCore& core() const;

  std::shared_ptr<detail::ReducerCore> core_;
};

}  // namespace gradsync
