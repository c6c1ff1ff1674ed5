#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/buffer.hpp>
#include <gradsync/config.hpp>
#include <gradsync/error.hpp>
#include <gradsync/stream.hpp>

namespace gradsync {

namespace detail {
class Backend;
struct Access;
}  // namespace detail

inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(5);

enum class LogLevel : std::uint8_t { debug, info, warn, off };

/// The options for logging and debugging, which all backends share.
struct Diagnostics {
  /// Compares each of the caller's collectives across the ranks before it runs, if any rank sets this or has
  /// `GRADSYNC_CHECK_OPERATIONS=1`. MPI then reports mismatched collectives at once, and NCCL reports them even without
  /// `compare_collectives`.
  bool check_operations = false;
  /// The folder for this rank's flight record if the group fails. If it is empty, `GRADSYNC_FLIGHT_RECORDS` is used.
  std::string flight_record_folder{};
  /// Receives log lines instead of standard error. Several threads may call it at once, even after a failed group has
  /// been destroyed, so it must own what it uses. It must not call gradsync. Its exceptions are ignored.
  std::function<void(LogLevel level, int rank, std::string_view line)> log_sink{};
  /// The lowest level that is logged. The default is the value of `GRADSYNC_LOG`, or else `warn`.
  std::optional<LogLevel> log_level{};
};

/// How elements are combined. `mean` needs a floating-point type. `min` and `max` of NaN are unspecified.
enum class ReduceOp : std::uint8_t { sum, mean, min, max };

struct StreamOptions {
  /// The stream to use instead of the current stream. It is ignored for host memory.
  std::optional<Stream> stream{};
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::sum;  ///< How the ranks' elements are combined.
  double scale = 1;             ///< Multiplies a floating-point sum or mean. It must be the same on all ranks.
  /// Gives the reference bits: the sum in rank order in f32 (f64 for f64), divided, scaled, and then rounded once.
  bool deterministic = false;
  std::optional<Stream> stream{};  ///< The stream to use instead of the current stream.
};

/// Says where `ProcessGroup::compare_replicas` found a difference.
struct Divergence {
  std::size_t buffer = 0;    ///< The position in the list of the first buffer that differs.
  std::vector<int> ranks{};  ///< The ranks that differ from the majority, or all ranks if there is a tie.
};

/// A handle to an operation that has been issued. Dropping the handle does not cancel the operation. Every method
/// throws `GroupError` if the group failed before the operation finished.
class GRADSYNC_API Work {
 public:
  Work() = default;  ///< Creates a handle to work that is already done.

  /// Makes the result safe to use: on the host for host memory, and on the current stream for device memory. On NCCL it
  /// does not block the host.
  void wait(const StreamOptions& options = {}) const;
  /// Blocks the host until the operation has finished.
  void synchronize() const;
  [[nodiscard]] bool done() const;  ///< Returns whether the operation has finished, without blocking.

 private:
  friend detail::Access;
  std::shared_ptr<detail::Backend> backend_;
  std::uint64_t ticket_ = 0;
};

/// Memory from `ProcessGroup::allocate`. Copies share the memory, which may outlive the group. Releasing it waits for
/// the operations that have been issued to the group so far.
class GRADSYNC_API Allocation {
 public:
  Allocation() = default;

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size_bytes() const { return memory_ ? size_bytes_ : 0; }
  [[nodiscard]] Device device() const { return device_; }
  /// Returns the whole allocation as elements of `dtype`.
  [[nodiscard]] Buffer as(DType dtype) const;

 private:
  friend detail::Access;
  std::shared_ptr<void> memory_;
  std::size_t size_bytes_ = 0;
  Device device_;
};

class ProcessGroup;

/// Gives a stretch of code, such as writing a checkpoint, more time than the group's timeout. While it lives, and for
/// at most `limit`, no operation of the group times out on any rank. This covers the group's Reducers and the groups
/// split from it or with it. Copies share one extension.
///
/// Only the straggler needs to create one, because the side channel tells the other ranks. If the straggler dies, they
/// still notice within about the usual timeout. In a group without a side channel, the waiting ranks must create one.
class GRADSYNC_API TimeoutExtension {
 public:
  /// Throws `UsageError` unless `limit` is positive.
  [[nodiscard]] TimeoutExtension(const ProcessGroup& group, std::chrono::milliseconds limit);

 private:
  std::shared_ptr<void> open_;
};

/// A set of ranks that communicate, created by `init` or by a function in <gradsync/mpi.hpp> or <gradsync/nccl.hpp>.
/// Copies are handles to one group, which shuts down with its last handle or `Work`; all ranks should release it at the
/// same point. If an exception releases it, the group fails, so that no rank keeps waiting for this one.
///
/// Operations run in the order issued. A call returns at once, unless NCCL must connect for a new peer or algorithm, or
/// the host is about 70 operations ahead of the device. All ranks must issue the same collectives in the same order,
/// with the same counts, types and options. On NCCL that order includes the buckets of the group's Reducers. Any thread
/// may call, but the caller must then keep the order.
///
/// The buffers of a call must all be on the group's device or, under MPI, all on the host. Outputs must not overlap
/// each other. Buffers must stay alive and untouched until the `Work` has been waited for. On a device, an operation
/// starts after the work that was on the current stream when it was issued.
///
/// Calls throw `UsageError` for bad arguments and `GroupError` once the group has failed. In a forked child, calls that
/// would communicate throw `UsageError`, and destructors do nothing.
class GRADSYNC_API ProcessGroup final {
 public:
  // Moving a group copies it, so no handle is ever empty.
  ProcessGroup(const ProcessGroup&) = default;
  ProcessGroup& operator=(const ProcessGroup&) = default;
  ~ProcessGroup() = default;

  [[nodiscard]] int rank() const;                  ///< Returns this process's rank, counting from 0.
  [[nodiscard]] int size() const;                  ///< Returns the world size.
  [[nodiscard]] Device device() const;             ///< Returns the group's CUDA device, or else the host.
  [[nodiscard]] std::string_view backend() const;  ///< Returns "mpi", "ucx" or "nccl".
  /// Returns whether reductions give the reference bits even without `deterministic`, as MPI does on one host.
  [[nodiscard]] bool always_deterministic() const;

  /// Reduces each buffer in place. All ranks end with the same bits.
  Work allreduce(BufferList buffers, const ReduceOptions& options = {}) const;
  /// Copies the buffers of rank `root` to all ranks. Types may differ and small buffers travel together, so pass a
  /// whole model in one call.
  Work broadcast(BufferList buffers, int root, const StreamOptions& options = {}) const;

  /// Gathers every rank's inputs on all ranks. Each output has `size()` blocks as long as its input, and block r
  /// receives rank r's input. An input may be this rank's own block of its output.
  Work allgather(BufferList inputs, BufferList outputs, const StreamOptions& options = {}) const;
  /// Reduces the inputs and divides the result among the ranks. Each input has `size()` blocks as long as its output,
  /// and rank r receives the reduction of block r. An output may be this rank's own block of its input.
  Work reduce_scatter(BufferList inputs, BufferList outputs, const ReduceOptions& options = {}) const;
  /// Sends block r of each input to rank r, and receives block r of each output from rank r. An input and its output
  /// have `size()` equal blocks, and must not overlap.
  Work alltoall(BufferList inputs, BufferList outputs, const StreamOptions& options = {}) const;

  /// Reduces each buffer in place on rank `root`. The other ranks' buffers keep their contents.
  Work reduce(BufferList buffers, int root, const ReduceOptions& options = {}) const;

  // In the next four calls, counts may differ from rank to rank and may be 0. A list has one buffer for each rank, and
  // all buffers have one type. Where the two ends of a transfer disagree on its count, the group fails.

  /// Gives `outputs[r]` the `input` of rank r, on all ranks. `input` may be this rank's own output.
  Work allgatherv(const Buffer& input, BufferList outputs, const StreamOptions& options = {}) const;
  /// Sends `inputs[r]` to rank r, and receives `outputs[r]` from rank r.
  Work alltoallv(BufferList inputs, BufferList outputs, const StreamOptions& options = {}) const;
  /// Gives `outputs[r]` on rank `root` the `input` of rank r. The other ranks' `outputs` are ignored, and may be `{}`.
  Work gather(const Buffer& input, BufferList outputs, int root, const StreamOptions& options = {}) const;
  /// Gives `output` on rank r the `inputs[r]` of rank `root`. The other ranks' `inputs` are ignored, and may be `{}`.
  Work scatter(BufferList inputs, const Buffer& output, int root, const StreamOptions& options = {}) const;

  /// These move data between two ranks, whose lists must have the same counts and types. A send may delay this rank's
  /// later operations until `peer` reaches its `recv`, so of two ranks that exchange data, one must receive first.
  Work send(BufferList buffers, int peer, const StreamOptions& options = {}) const;
  Work recv(BufferList buffers, int peer, const StreamOptions& options = {}) const;
  /// Starts all these sends and receives together, so their order cannot cause a deadlock, as in a ring or between the
  /// stages of a pipeline. The buffers for one peer and direction act as one `send` or `recv` of that list. On NCCL
  /// none of them ends until all are matched, so the peers must not need one to end before they match another.
  Work send_recv(const std::vector<PeerBuffer>& sends, const std::vector<PeerBuffer>& recvs,
                 const StreamOptions& options = {}) const;

  /// Blocks until all ranks have entered, and the group's earlier operations and the current stream's earlier work
  /// are done. Other streams may still be running.
  void barrier(const StreamOptions& options = {}) const;
  /// Runs a barrier that may wait for `limit`, if that is longer than the group's timeout.
  template <class Rep, class Period>
  void barrier(std::chrono::duration<Rep, Period> limit, const StreamOptions& options = {}) const {
    const TimeoutExtension extension(*this, std::chrono::ceil<std::chrono::milliseconds>(limit));
    barrier(options);
  }

  /// Compares a 64-bit digest of each buffer across the ranks, and returns nothing if all ranks hold the same bits. It
  /// is collective and blocking, and all ranks get the same answer.
  [[nodiscard]] std::optional<Divergence> compare_replicas(BufferList buffers, const StreamOptions& options = {}) const;

  /// Forms a new group of the ranks with the same `color`, ordered by `key` and then by their rank here. A negative
  /// `color` joins none. It is collective and blocking. The new group fails or shuts down independently of this one.
  [[nodiscard]] std::optional<ProcessGroup> split(int color, int key = 0) const;

  /// Returns zeroed memory on the group's device, aligned to 256 bytes. The backend reduces it fastest when all ranks
  /// pass the same part of it. The call is collective and blocking, and the size must be the same on all ranks. A
  /// forked child gets a private copy of up to 16 MiB of shared host memory, and cannot access more.
  [[nodiscard]] Allocation allocate(std::size_t size_bytes) const;

  /// Fails the group with `reason`, which ends every wait on all ranks. Any thread may call it at any time.
  void abort(std::string_view reason) const;

  /// Throws `GroupError` if the group or one of its Reducers has failed, and never waits. A program that only replays a
  /// CUDA graph needs this, because it makes no other call that could report a failure.
  void check() const;

  /// Writes this rank's last 2048 operations, its Reducers' included, to a JSON file in `folder`, and returns the
  /// file's path. Any thread may call it at any time, also after a failure. Throws `FileError`.
  std::string write_flight_record(const std::string& folder) const;

 private:
  friend detail::Access;
  explicit ProcessGroup(std::shared_ptr<detail::Backend> backend);
  std::shared_ptr<detail::Backend> backend_;
};

}  // namespace gradsync
