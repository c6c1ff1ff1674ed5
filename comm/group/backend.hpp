#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

#include <gradsync/process_group.hpp>

#include "comm/base/fork.hpp"
#include "comm/group/operation.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail {

/// Operations are numbered from 1 as they are submitted, and finish in that order. Ticket 0 is always done.
using Ticket = std::uint64_t;
/// That of every captured operation, which runs whenever its graph is launched. Only its capture can wait for it.
inline constexpr Ticket kCapturedTicket = ~Ticket{0};

class ReplicaCheck;

/// One order of operations. A Reducer's backend has its own, or shares its group's.
struct Order {
  /// Held while an operation takes its place.
  std::mutex turn;
  /// How many operations that involve other ranks have been submitted.
  std::atomic<std::uint64_t> operations = 0;
};

/// What a backend implements. All of it is thread-safe.
class Backend : public Inheritable, public std::enable_shared_from_this<Backend> {
 public:
  /// `group` is what `ProcessGroup::allocate` gives. `control` is host memory that the device can reach too.
  /// `arena` is like `group`, but all ranks promise to allreduce the same parts of it, as f32 or bf16.
  enum class Memory : std::uint8_t { group, control, arena };

  virtual ~Backend();

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual bool always_deterministic() const = 0;
  [[nodiscard]] virtual bool reduces_host_memory() const = 0;
  /// Whether `duplicate` keeps the order of operations. Ranks must then launch buckets and their own collectives in one
  /// order, and each step must end with a `Kind::token`.
  [[nodiscard]] virtual bool shares_order() const { return false; }

  /// Whether `stream` is being captured into a CUDA graph. If so, a backend that cannot take part rejects `call`.
  [[nodiscard]] bool captures(const char* call, Stream stream) const;
  /// Rejects `call` if `stream` is being captured.
  void forbid_capture(const char* call, Stream stream) const;
  /// Operations submitted from now on start after the work that `stream` has been given so far. Captured operations
  /// and streams have an order of their own.
  virtual void wait_stream(Stream stream, bool captured) = 0;
  Ticket submit(const Operation& operation);
  /// Makes the outputs of all operations up to `ticket` safe to use on `stream`, or on the host if that is where they
  /// lie.
  virtual void order(Ticket ticket, Stream stream) = 0;
  virtual void synchronize(Ticket ticket) = 0;
  virtual bool done(Ticket ticket) = 0;
  virtual void barrier(Stream stream) = 0;
  /// Waits until the operations so far have finished or, after a failure, have been stopped or given up on.
  virtual void quiesce() noexcept = 0;

  /// Before releasing what captured operations use: if a graph still has any, warns and marks memory as at risk.
  virtual void check_graphs_gone() noexcept {}

  /// Zeroes memory on the group's device, in the order of `stream` and not as an operation of the group.
  virtual void zero(std::span<const Segment> segments, DType dtype, Stream stream) = 0;

  /// Collective. Zeroed memory, whose release waits for the group's operations.
  std::shared_ptr<void> allocate(std::size_t size_bytes, Memory memory);
  /// Collective. Null for a negative colour.
  virtual std::shared_ptr<Backend> split(int color, int key) = 0;
  /// Collective. The same group in a new communicator.
  virtual std::shared_ptr<Backend> duplicate() = 0;
  /// Collective. Does now what the first launch of a step's operations would otherwise hold up the host for.
  virtual void prepare(std::span<const Operation* const> /*operations*/, Label /*label*/) {}
  /// Fills in the times of operations that have finished, where they did not as they ran.
  virtual void read_timings(std::span<Timing* const> /*timings*/) {}
  /// Collective and blocking. `operation` is a `digest` with any number of inputs.
  std::optional<Divergence> compare_replicas(const Operation& operation);

  /// How many operations that involve other ranks have been submitted here, without the tokens.
  [[nodiscard]] std::uint64_t collectives() const { return collectives_; }
  /// Likewise, to the other backends that share the order.
  [[nodiscard]] std::uint64_t others_collectives() const;

 protected:
  explicit Backend(Context context, std::shared_ptr<Order> order = std::make_shared<Order>());

  /// The first thing for a destructor to do.
  void leave() noexcept;

  [[nodiscard]] const std::shared_ptr<Order>& shared_order() const { return order_; }
  [[nodiscard]] std::mutex& turn() const { return order_->turn; }

 private:
  friend Access;

  /// Rejects `call` if the library underneath has been shut down.
  virtual void require_running(const char* /*call*/) const {}
  /// Null if operations can be captured.
  [[nodiscard]] virtual const char* why_not_captured() const = 0;
  /// Needs the turn.
  [[nodiscard]] virtual Signature sign(const Operation& operation) const { return Signature::of(operation); }
  /// `label` takes the place of the operation's own.
  virtual Ticket enqueue(const Operation& operation, const Label& label, const Signature& signature) = 0;
  virtual std::shared_ptr<void> obtain(std::size_t size_bytes, Memory memory) = 0;

  Context context_;
  std::shared_ptr<Order> order_;
  std::atomic<std::uint64_t> collectives_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::once_flag tracked_;
  std::mutex replica_mutex_;
  /// Made when first needed and then kept, because releasing device memory waits for the whole device.
  std::unique_ptr<ReplicaCheck> replica_check_;
};

/// The library's way into its public handles.
struct Access {
  static ProcessGroup group(std::shared_ptr<Backend> backend);
  static Backend& backend(const ProcessGroup& group);
  static Work work(std::shared_ptr<Backend> backend, Ticket ticket);
  static Allocation allocation(std::shared_ptr<void> memory, std::size_t size_bytes, Device device);

 private:
  /// A handle can be a backend's last owner, and a forked child may destroy the handle.
  static void track(const std::shared_ptr<Backend>& backend);
};

inline Stream stream_or_current(const std::optional<Stream>& named, Device device) {
  return named ? *named : current_stream(device);
}

/// Whether this is `cudaStreamPerThread`, the one handle that means a different stream on each thread.
inline bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream.handle()) == 2; }

}  // namespace gradsync::detail
