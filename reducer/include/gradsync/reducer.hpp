#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/parameter.hpp>
#include <gradsync/process_group.hpp>
#include <gradsync/sharding.hpp>

namespace gradsync {

namespace detail {
class ReducerCore;
struct ReducerAccess;
}  // namespace detail

/// Says who owns the gradients' memory.
enum class Storage : std::uint8_t {
  /// The Reducer owns it, and it is the kind that the backend reduces fastest. See `Reducer::gradient`.
  views,
  /// The caller owns it, at fixed addresses. See `Parameter::gradient`.
  inplace,
  /// The caller owns it, at any address, and the Reducer reduces a copy. See `HookOptions::gradient`.
  staged,
};

/// Returns "views", "inplace" or "staged".
GRADSYNC_API std::string_view name_of(Storage storage);

/// The bucket that a `CommHook` is to reduce. Its parameters change when the buckets are rebuilt, so a hook should keep
/// its state by parameter.
struct GradBucket {
  std::size_t index = 0;  ///< Its position in the plan.
  /// Empty and sparse parameters are left out, and so is a bucket that has no others.
  std::vector<ParameterId> parameters{};
  std::vector<Buffer> gradients{};  ///< The gradient of each of those. They all have one type.
  /// The same memory in as few buffers as possible, with the same counts on all ranks. They may include zeros between
  /// the gradients, which must stay zeros.
  std::vector<Buffer> buffers{};
  Stream stream{};  ///< On a GPU, the stream for the hook's kernels. It is the current stream while the hook runs.
};

/// The caller's own way to reduce a bucket, like a communication hook of DDP.
struct CommHook {
  /// The ranks compare this, so put any settings into it that they must agree on.
  std::string name{};
  /// Replaces this rank's gradients in `bucket` by the result, using the operations of `group`. It is called for each
  /// bucket in plan order, never for two at once, and must not call the Reducer. Operations that it has not waited for
  /// end before the result is used.
  ///
  /// With MPI and UCX it runs on a thread of the Reducer, where waiting for an operation delays no hook of backward. On
  /// NCCL it runs in the call that launches the bucket, and only enqueues work. If it throws, the group fails.
  std::function<void(const GradBucket& bucket, const ProcessGroup& group)> reduce{};
};

/// The options of a Reducer. All except `record_timings` and `trace_folder` must be the same on all ranks.
struct ReducerOptions {
  Storage storage = Storage::views;  ///< Says who owns the gradients' memory.
  /// Lets a rank leave gradients out of a step, at the cost of one more small collective in every step.
  bool find_unused_parameters = false;
  /// Makes an unused gradient contribute what its memory holds instead of zeros. `staged` does not allow it.
  bool send_unused_contents = false;
  ReduceOp op = ReduceOp::mean;  ///< The reduction, which is `mean` or `sum`.
  /// Gives the reference bits on every backend, for any plan and any layout of ranks over hosts.
  bool deterministic = false;
  /// If false, every bucket is launched at `finish`. NCCL needs that if the ranks would otherwise interleave buckets
  /// and the group's other collectives in different orders.
  bool overlap = true;
  /// If false with `staged`, the results stay in the Reducer's copy and are not copied back to the caller's memory.
  bool copy_back = true;
  /// The size limit of each type's first bucket, which is small so that communication starts early.
  std::size_t first_bucket_bytes = std::size_t{1} << 20;
  /// The size limit of all later buckets. A bucket closes with the gradient that takes it to its limit.
  std::size_t bucket_bytes = std::size_t{25} << 20;
  /// The buckets to use instead of the default ones. They are never rebuilt.
  std::optional<Plan> plan{};
  /// Enables `Step::timings` and `Step::statistics`. On NCCL it records two timed events for each bucket.
  bool record_timings = false;
  /// Lets each rank give a step number and a weight to a synchronised pass, `abandon` the pass, or `join` the others
  /// when it has no more data. It costs two small collectives in every step, and on NCCL a pass that scales.
  bool step_agreement = false;
  /// Gives each rank only its `Reducer::shard` of each result, as in ZeRO. The rest of a gradient is undefined.
  bool sharded = false;
  /// With `bf16` or `f16`, f32 gradients are sent as that type. With `f32`, bf16 gradients are summed in f32, as f16
  /// gradients always are. With `i8`, all but f64 gradients are sent in 8 bits, rounded at random so that they are
  /// right on average. It has no effect on other gradients, or at world size 1.
  std::optional<DType> wire_dtype{};
  /// Enables `Step::norm` and `Reducer::norm_buffer`. Each rank reads its share of the results once more, and one small
  /// collective adds up the squares.
  bool compute_norm = false;
  /// Makes this rank record a trace in a new file in this folder. If it is empty, `GRADSYNC_TRACES` is used.
  std::string trace_folder{};
  /// A file from `gradsync tune` to use instead of `plan`. Every rank reads it. See `read_plan`.
  std::string plan_file{};
  ShardRule shard_rule = ShardRule::elements;  ///< How `sharded` divides the parameters among the ranks.
  /// Enables `Reducer::next_bucket`, and rules out `abandon`. On NCCL it costs a small collective for each bucket.
  bool bucket_results = false;
  /// Reduces the buckets in place of `op`, `deterministic` and `wire_dtype`, at any world size. With `step_agreement`,
  /// gradients are first scaled so that their plain `op` is the weighted one.
  CommHook comm_hook{};
  /// The last bucket cannot overlap with backward. This cuts each type's down to `first_bucket_bytes` or one gradient,
  /// if that lets at least 2 MiB be launched earlier. If it is false, the buckets are exactly DDP's.
  bool small_last_bucket = true;
};

struct PassOptions {
  /// If false, the pass only accumulates: nothing is sent, and used parameters are remembered for the next reduction.
  bool sync = true;
  /// The stream on which this pass's gradients are written, instead of the current stream.
  std::optional<Stream> stream{};
  /// The step's number, from 0 to 2^53 - 1, which by default is one more than the last. The group fails if the ranks
  /// disagree on it. This and `weight` need `step_agreement` and a synchronised pass.
  std::optional<std::int64_t> step{};
  /// This rank's weight for the whole window, such as its number of tokens, from 0 to 2^64. The mean becomes
  /// `sum(weight * gradient) / sum(weight)`. With weight 0, no gradient need be marked, and zeros are sent.
  double weight = 1;
};

struct HookOptions {
  /// The gradient's memory, which is given with `staged` only. The last one given before a reduction is used. It must
  /// stay alive until that pass's `finish` or, on a device, until the stream of `finish` reaches that point.
  std::optional<Gradient> gradient{};
  /// The stream that writes the gradient, if it is not the stream of the pass.
  std::optional<Stream> stream{};
  /// The rows to add to a sparse gradient, which are given with every hook of such a parameter and no other. They are
  /// on the group's device, in any order, and may repeat or be none. They are copied, on a device by the hook's stream.
  std::optional<SparseRows> rows{};
};

/// The timeline of one bucket, in microseconds since `begin`.
struct BucketTiming {
  std::size_t size_bytes = 0;  ///< The size of its gradients.
  double ready_us = 0;         ///< When its last gradient was marked ready.
  double launched_us = 0;      ///< When it was handed to the backend, which happens in plan order.
  double started_us = 0;       ///< When the backend began it. It may still have waited for other ranks after that.
  double done_us = 0;          ///< When it had been reduced.
  std::size_t wire_bytes = 0;  ///< Its size in the wire type, or `size_bytes` with a `comm_hook`.
};

/// The times and sizes of a pass on this rank. On a GPU, `backward_us` and `exposed_us` are the device's times.
struct StepStatistics {
  /// The time from `begin` until `finish` was called.
  double backward_us = 0;
  /// The time from then until the results were there, which is the communication that backward did not hide.
  double exposed_us = 0;
  /// The sum of the buckets' times from `started_us` to `done_us`.
  double communication_us = 0;
  std::size_t gradient_bytes = 0;  ///< The sum of the buckets' `size_bytes`.
  std::size_t wire_bytes = 0;      ///< The sum of their `wire_bytes`.
  std::vector<BucketTiming> buckets{};
  std::size_t sparse_bytes = 0;  ///< What this rank sent for sparse gradients, which comes on top of the buckets.
};

/// The norm of all reduced gradients together. It has the same bits on all ranks.
struct GradientNorm {
  /// The Euclidean norm, computed in f64.
  double value = 0;
  /// This is false if any element is Inf or NaN, or if the squares of f64 gradients overflow.
  bool finite = true;
};

/// A bucket whose results are safe to read, from `Reducer::next_bucket`.
struct ReducedBucket {
  std::vector<ParameterId> parameters{};
  std::vector<Gradient> gradients{};  ///< Where each of those has its result, as `Step::gradient` will say.
};

/// The outcome of a pass. It is valid until its Reducer's next `begin` or `cancel`, and throws `UsageError` after that.
/// With `step_agreement` on a GPU, `reduced`, `number`, `total_weight` and `used` wait for the device.
class GRADSYNC_API Step {
 public:
  /// Returns false after a pass that only accumulated; the other methods then describe this rank alone. It also returns
  /// false on all ranks if a rank abandoned the step or all weights were 0. The gradients are then undefined.
  [[nodiscard]] bool reduced() const;
  /// Returns the step number that the ranks agreed on, or else the count of synchronised passes before this one.
  [[nodiscard]] std::int64_t number() const;
  /// Returns the sum of the ranks' weights: the world size without `step_agreement`, and 0 for an accumulating pass.
  [[nodiscard]] double total_weight() const;
  /// Returns whether any rank used the parameter since the previous reduction; if not, an optimiser should skip it. It
  /// is false in a skipped step. On a GPU it may wait for the device, unless this rank used the parameter.
  [[nodiscard]] bool used(ParameterId id) const;
  /// Returns where the result is. With `staged` that is the Reducer's copy, unless it was copied back.
  [[nodiscard]] Gradient gradient(ParameterId id) const;
  /// Returns the result of a sparse parameter after a synchronised pass: each row that any rank gave, once and in
  /// ascending order.
  [[nodiscard]] SparseRows rows(ParameterId id) const;

  /// Blocks the host until the gradients are reduced, and throws `GroupError` if they never will be. Only NCCL needs
  /// this: without it, a failure after `finish` has returned is reported by the next call.
  void synchronize() const;

  /// Returns how many collectives the pass took, apart from tokens, a `comm_hook`'s and the rebuilding of the buckets.
  [[nodiscard]] std::size_t collectives() const;
  /// Returns the buckets' timelines in launch order. It needs `record_timings`, and calls `synchronize`.
  [[nodiscard]] std::vector<BucketTiming> timings() const;
  /// Returns the pass's totals and those timelines. It needs `record_timings`, and calls `synchronize`.
  [[nodiscard]] StepStatistics statistics() const;
  /// Returns the gradient norm. It needs `compute_norm` and a step that was `reduced`. On a GPU it waits for the
  /// device, which `Reducer::norm_buffer` avoids.
  [[nodiscard]] GradientNorm norm() const;

 private:
  friend class Reducer;
  Step(std::weak_ptr<detail::ReducerCore> core, std::uint64_t pass);

  std::weak_ptr<detail::ReducerCore> core_;
  std::uint64_t pass_;
};

/// Averages gradients across the ranks of a group while the backward pass is still running.
///
/// A *pass* runs from `begin` to `finish`. A *window* is a synchronised pass with the accumulating passes before it.
/// All ranks must make the same number of synchronised passes. Every method is thread-safe.
///
/// A call that is out of order or has a bad argument throws `UsageError` and changes nothing. Anything that could make
/// the result wrong, such as a gradient that is marked too often or not at all, fails the group. That call and every
/// later one throw `GroupError`.
class GRADSYNC_API Reducer final {
 public:
  /// The constructor is collective and blocking. `parameters` are in registration order, which is roughly that of the
  /// forward pass. The ranks compare their parameters and options, and all fail with the first difference. On NCCL the
  /// buckets share the group's communicator and its order of collectives. Throws `FileError` if the plan file cannot be
  /// used or a trace cannot be recorded.
  Reducer(const ProcessGroup& group, std::vector<Parameter> parameters, const ReducerOptions& options = {});
  /// Cancels a pass that is running, and waits for what is in flight. If an exception destroys the Reducer, the group
  /// fails, so that no rank keeps waiting for this one.
  ~Reducer();

  Reducer(Reducer&& other) noexcept;
  Reducer& operator=(Reducer&& other) noexcept;

  /// Returns the memory to which backward writes the gradient. The address never changes. With `views` it starts as
  /// zeros and is aligned to 256 bytes. It cannot be used with `staged`.
  [[nodiscard]] Gradient gradient(ParameterId id) const;
  /// Returns the memory that holds all gradients, with zeros between them. A copy keeps it alive after the Reducer is
  /// gone. With `staged` it is the Reducer's copy of the gradients. It cannot be used with `inplace`.
  [[nodiscard]] Allocation arena() const;
  /// Returns the memory within which `Step::rows` of a sparse parameter lies. A copy keeps it alive in the same way.
  [[nodiscard]] Allocation sparse_arena(ParameterId id) const;
  /// Zeroes all gradients, on the current stream for device memory, and drops the sparse rows given so far. It cannot
  /// be used with `staged`, or between the first `mark_ready` of a pass and its `finish`.
  void zero_gradients(const StreamOptions& options = {});

  void begin(const PassOptions& options = {});  ///< Starts a pass. Call it before each backward.
  /// Says that backward has written the gradient, or has queued that write on the stream, and launches the buckets that
  /// are then due. After a synchronised pass's last call for a gradient, do not touch its memory until `finish`.
  void mark_ready(ParameterId id, const HookOptions& options = {});
  /// Says that `mark_ready` will not be called for `id` in this pass, so that its bucket need not wait for `finish`. It
  /// needs `find_unused_parameters`.
  void mark_unused(ParameterId id);
  /// Ends backward, and makes the results of the next bucket in plan order safe to read, as `finish` does for all. An
  /// optimiser can then work on one bucket while the others travel. It returns nothing after the last bucket, or if the
  /// step is skipped. `finish` must follow. Sparse parameters are left out. It needs `bucket_results` and a
  /// synchronised pass.
  std::optional<ReducedBucket> next_bucket(const StreamOptions& options = {});
  /// Launches the remaining buckets, and makes the results safe to use: on the host for host memory, and on the current
  /// stream for device memory. On NCCL it does not block the host, unless a parameter is sparse.
  Step finish(const StreamOptions& options = {});
  /// Drops the window, and leaves the gradients' contents to the caller. Once a bucket has been launched, other ranks
  /// depend on this step, so the group fails instead. It does not throw for that, and is safe in an exception handler.
  void cancel();

  /// Gives up the window, for example for lack of memory, and makes all ranks skip its step. It replaces the
  /// synchronised pass's `finish`, and may come at any earlier point, even before `begin`. It needs `step_agreement`.
  Step abandon(const StreamOptions& options = {});
  /// Takes part in the other ranks' next step with weight 0, for a rank that has no more data, and returns the result.
  /// It returns nothing once all ranks have joined, so every rank ends with `while (auto step = reducer.join())`. Call
  /// it between windows, and zero the gradients afterwards as after any step. It needs `step_agreement`.
  std::optional<Step> join(const StreamOptions& options = {});

  /// Returns the elements of a parameter whose result goes to `rank`, or to this rank. They never change. A shard may
  /// be empty, and it is the whole parameter without `sharded` or if that is sparse.
  [[nodiscard]] Shard shard(ParameterId id, std::optional<int> rank = {}) const;
  /// Gives all ranks each other's shards of `parameters`, in place. It is collective, and is called between passes.
  /// Pass one buffer on the group's device for each parameter, with the same count and any type, or with a count of 0
  /// to leave that parameter out. Without `sharded` nothing is sent.
  Work allgather_shards(BufferList parameters, const StreamOptions& options = {});
  /// Like `allgather_shards`, but gathers a few parameters at a time in registration order, and returns a `Work` for
  /// each parameter. Forward can then start at once, and wait for each just before it uses it.
  std::vector<Work> allgather_in_forward_order(BufferList parameters, const StreamOptions& options = {});

  /// Returns two f64 on the group's device, at a fixed address. The first is the norm. The second is 1 if the norm is
  /// not finite or `skip_flag` is set, and 0 otherwise. `finish` makes them safe to use, so kernels can clip or skip
  /// with no wait on the host. It needs `compute_norm`.
  [[nodiscard]] Allocation norm_buffer() const;
  /// Returns one f32 on the group's device, at a fixed address, which `finish` makes safe to use. It is 0 until a step
  /// is lost after its `finish` has returned, as can happen on NCCL, and 1 from then on. That step's gradients are
  /// zeros. An optimiser that is already on the stream must do nothing while the flag is set, or momentum and weight
  /// decay would still move the weights.
  [[nodiscard]] Allocation skip_flag() const;

  /// Returns the buckets of the synchronised pass that is running, or else of the next one.
  [[nodiscard]] Plan plan() const;

 private:
  friend detail::ReducerAccess;
  explicit Reducer(std::shared_ptr<detail::ReducerCore> core);
  [[nodiscard]] detail::ReducerCore& core() const;

  std::shared_ptr<detail::ReducerCore> core_;
};

}  // namespace gradsync
