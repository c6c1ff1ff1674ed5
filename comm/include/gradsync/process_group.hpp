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

/// For the options of a group's factory.
struct Diagnostics {
  /// Compares each of the group's own collectives across the ranks before it runs, if any rank asks for that. MPI then
  /// names a mismatch at once, and NCCL does so even without `compare_collectives`. GRADSYNC_CHECK_OPERATIONS=1 sets it
  /// too.
  bool check_operations = false;
  /// Where this rank writes its flight record if the group fails. If it is empty, GRADSYNC_FLIGHT_RECORDS says.
  std::string flight_record_folder{};
  /// Receives the log's lines in place of standard error. It is called from any thread, several at once, and possibly
  /// after a failed group is gone, so it must own what it uses. It must not call gradsync. What it throws is ignored.
  std::function<void(LogLevel level, int rank, std::string_view line)> log_sink{};
  /// The least that is logged. Without it GRADSYNC_LOG says, or else it is `warn`.
  std::optional<LogLevel> log_level{};
};

/// What `min` and `max` make of NaN is unspecified. `mean` is for floating-point types.
enum class ReduceOp : std::uint8_t { sum, mean, min, max };

struct StreamOptions {
  /// Takes the place of the current stream. Host memory has no use for it.
  std::optional<Stream> stream{};
};

struct ReduceOptions {
  ReduceOp op = ReduceOp::sum;
  /// Multiplies a floating-point sum or mean. The same on all ranks.
  double scale = 1;
  /// Give the reference bits: the sum in rank order in f32 (f64 for f64), divided, scaled, then rounded once.
  bool deterministic = false;
  std::optional<Stream> stream{};
};

/// Where replicas have drifted apart.
struct Divergence {
  /// The position in the list of the first buffer that differs.
  std::size_t buffer = 0;
  /// The ranks that are outvoted on it, or all of them if there is a tie.
  std::vector<int> ranks{};
};

/// An operation that has been issued. Dropping the handle does not cancel it. Every method throws `GroupError` if the
/// group failed before the operation finished.
class GRADSYNC_API Work {
 public:
  /// Work that is already done.
  Work() = default;

  /// Makes the result safe to use: on the host for host memory, and on the current stream for device memory. NCCL
  /// does so without blocking the host.
  void wait(const StreamOptions& options = {}) const;
  /// Blocks the host until the operation has finished.
  void synchronize() const;
  [[nodiscard]] bool done() const;

 private:
  friend detail::Access;
  std::shared_ptr<detail::Backend> backend_;
  std::uint64_t ticket_ = 0;
};

/// Memory from `ProcessGroup::allocate`. Copies share it, and it may outlive the group. Releasing it waits for the
/// operations that the group has been given so far.
class GRADSYNC_API Allocation {
 public:
  Allocation() = default;

  [[nodiscard]] void* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size_bytes() const { return memory_ ? size_bytes_ : 0; }
  [[nodiscard]] Device device() const { return device_; }
  /// The whole allocation as elements of `dtype`.
  [[nodiscard]] Buffer as(DType dtype) const;

 private:
  friend detail::Access;
  std::shared_ptr<void> memory_;
  std::size_t size_bytes_ = 0;
  Device device_;
};

class ProcessGroup;

/// Gives a stretch of code, such as writing a checkpoint, more time than the group's timeout. While it lives, and for
/// at most `limit`, no operation of the group times out on any rank. That includes its Reducers and the groups split
/// from it or with it. Copies share one extension.
///
/// It is enough that the slow rank makes one, since the side channel tells the others. If that rank dies, they still
/// notice within about the usual timeout. In a group without a side channel, the ranks that wait must make one.
class GRADSYNC_API TimeoutExtension {
 public:
  /// Throws `UsageError` unless `limit` is positive.
  [[nodiscard]] TimeoutExtension(const ProcessGroup& group, std::chrono::milliseconds limit);

 private:
  std::shared_ptr<void> open_;
};

/// Ranks that communicate, made by a factory in <gradsync/mpi.hpp> or <gradsync/nccl.hpp>. Copies are handles to one
/// group, which shuts down with the last of them and of its `Work`s; all ranks should let go of it at the same point.
/// If an exception is what releases it, the group fails, so that no rank waits for this one.
///
/// Operations run in the order issued. They return at once, except while NCCL connects for a new peer or algorithm, or
/// when the host is about 70 operations ahead of the device. All ranks must issue the same collectives in the same
/// order, with the same counts, types and options; on NCCL that order includes the buckets of the group's Reducers. Any
/// thread may call; keeping that order is then up to the caller.
///
/// The buffers of a call lie together on the group's device or, under MPI, together on the host. Those that are written
/// must not overlap each other. They must stay alive and untouched until the `Work` has been waited for. On a device,
/// an operation starts after the work that the current stream had been given when it was issued.
///
/// Calls throw `UsageError` for bad arguments and `GroupError` once the group has failed. In a forked child, calls that
/// would communicate throw `UsageError`, and destructors do nothing.
class GRADSYNC_API ProcessGroup final {
 public:
  // Moving copies, so that no handle is ever empty.
  ProcessGroup(const ProcessGroup&) = default;
  ProcessGroup& operator=(const ProcessGroup&) = default;
  ~ProcessGroup() = default;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Device device() const;
  /// "mpi" or "nccl".
  [[nodiscard]] std::string_view backend() const;
  /// Whether reductions give the reference bits even without `deterministic`, as MPI does on one host.
  [[nodiscard]] bool always_deterministic() const;

  /// Reduces each buffer in place. All ranks end with the same bits.
  Work allreduce(BufferList buffers, const ReduceOptions& options = {}) const;
  /// Small buffers travel together, so pass all of a model's in one call. They may have different types.
  Work broadcast(BufferList buffers, int root, const StreamOptions& options = {}) const;

  /// Each output has `size()` blocks as long as its input, and block r receives rank r's input. An input may be this
  /// rank's own block of its output.
  Work allgather(BufferList inputs, BufferList outputs, const StreamOptions& options = {}) const;
  /// Each input has `size()` blocks as long as its output, and rank r receives the reduction of the blocks r. An
  /// output may be this rank's own block of its input.
  Work reduce_scatter(BufferList inputs, BufferList outputs, const ReduceOptions& options = {}) const;
  /// Each input and its output have `size()` equal blocks. Block r of the input goes to rank r, and block r of the
  /// output comes from it. They must not overlap.
  Work alltoall(BufferList inputs, BufferList outputs, const StreamOptions& options = {}) const;

  /// A send may hold up this rank's later operations until `peer` reaches the matching `recv`, whose list has the
  /// same counts and types. Of two ranks that exchange data, one must therefore receive first.
  Work send(BufferList buffers, int peer, const StreamOptions& options = {}) const;
  Work recv(BufferList buffers, int peer, const StreamOptions& options = {}) const;

  /// Blocks until all ranks have entered, and the group's earlier operations and the current stream's earlier work
  /// are done. Other streams may still be running.
  void barrier(const StreamOptions& options = {}) const;
  /// A barrier that may wait for `limit`, if that is longer than the group's timeout.
  template <class Rep, class Period>
  void barrier(std::chrono::duration<Rep, Period> limit, const StreamOptions& options = {}) const {
    const TimeoutExtension extension(*this, std::chrono::ceil<std::chrono::milliseconds>(limit));
    barrier(options);
  }

  /// Collective and blocking. Compares a 64-bit digest of each buffer across the ranks, and returns nothing if they all
  /// hold the same bits. All ranks get the same answer.
  [[nodiscard]] std::optional<Divergence> compare_replicas(BufferList buffers, const StreamOptions& options = {}) const;

  /// Collective and blocking. Ranks with the same `color` form a new group, numbered by `key` and then by their rank
  /// here. A negative `color` joins none. The new group fails or shuts down independently of this one.
  [[nodiscard]] std::optional<ProcessGroup> split(int color, int key = 0) const;

  /// Collective and blocking, with the same size on all ranks. Returns zeroed memory on the group's device, aligned to
  /// 256 bytes, of the kind that the backend reduces fastest when all ranks pass the same part of it. A forked
  /// child gets a private copy of up to 16 MiB of shared host memory, and cannot access more.
  [[nodiscard]] Allocation allocate(std::size_t size_bytes) const;

  /// Fails the group with `reason`, and so ends every wait on it, on all ranks. Any thread may call it at any time.
  void abort(std::string_view reason) const;

  /// Throws `GroupError` if the group or one of its Reducers has failed, and waits for nothing. A program that only
  /// replays a CUDA graph makes no other call that could tell it.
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
