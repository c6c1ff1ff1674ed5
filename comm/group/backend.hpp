#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "comm/base/fork.hpp"
#include "comm/base/profiler_range.hpp"
#include "comm/group/operation.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail {

/// Operations are numbered from 1 as they are submitted, and finish in that order. Ticket 0 is always done.
using Ticket = std::uint64_t;
/// All operations captured in a CUDA graph share this ticket. Only a stream in the same capture can wait for it.
inline constexpr Ticket kCapturedTicket = ~Ticket{0};

enum class Memory : std::uint8_t {
  /// Memory on the group's device, such as `ProcessGroup::allocate` returns.
  group,
  /// Host memory for small control data, which the backend's operations can reach. On NCCL it is pinned.
  control,
  /// Like `control`, but always pinned if the group has a GPU, so that the kernels of an `op::Compute` can reach it.
  mapped,
  /// Like `group`, but all ranks promise to allreduce the same offsets in f32 or bf16, so NCCL may register it.
  arena,
};

/// Callers ask what a backend can do, and never which one it is.
struct Capabilities {
  std::string_view name;
  bool always_deterministic = false;
  bool reduces_host_memory = false;
  Summation summation = Summation::at_owner;
  /// Whether a `duplicate` uses the same queue, so that all ranks must interleave their operations in one order.
  bool shares_order = false;
  /// Whether an operation can end normally with corrupted data, so that a step must end with an `op::StepToken`.
  bool needs_step_token = false;
  /// Why operations cannot be captured in a CUDA graph, or null if they can.
  const char* why_not_captured = nullptr;
};

/// Serialises the operations of one queue. A backend and its duplicates share it if `Capabilities::shares_order`.
struct Order {
  /// Held while an operation is being submitted.
  std::mutex mutex;
  /// How many collectives, sends and receives have been submitted, not counting step tokens.
  std::atomic<std::uint64_t> collectives = 0;
};

class ReplicaCheck;

/// A queue of operations on one communicator. All methods are thread-safe.
class Backend : public Inheritable, public std::enable_shared_from_this<Backend> {
 public:
  /// Whether the caller is about to release memory that captured operations may use.
  enum class Releasing : std::uint8_t { no, yes };

  virtual ~Backend();

  /// Operations submitted from now on start after the work that `stream` has been given so far.
  virtual void wait_stream(Stream stream, bool captured) = 0;
  virtual Ticket submit(const Operation& operation) = 0;
  /// Makes `stream` wait for all operations up to `ticket`. If they work on host memory, the calling thread waits.
  virtual void make_stream_wait(Ticket ticket, Stream stream) = 0;
  virtual void synchronize(Ticket ticket) = 0;
  virtual bool done(Ticket ticket) = 0;
  /// Waits until all submitted operations have finished or, after a failure, have been aborted or given up on. With
  /// `Releasing::yes`, if a CUDA graph still holds some, it warns and keeps the group's memory from being freed.
  virtual void quiesce(Releasing releasing) noexcept = 0;

  // These four are collective.

  /// Returns zeroed memory, whose release waits for the backend's operations.
  virtual std::shared_ptr<void> allocate(std::size_t size_bytes, Memory memory) = 0;
  /// Splits the ranks as MPI_Comm_split does. Returns null for a negative colour.
  virtual std::shared_ptr<Backend> split(int color, int key) = 0;
  /// Returns a backend of the same ranks with a new communicator id, which fails when this one does.
  virtual std::shared_ptr<Backend> duplicate(Label label) = 0;
  /// Connects and allocates for the operations that `list()` returns, so that their first launch does not block.
  virtual void warm_up(const std::function<std::vector<const Operation*>()>& list, Label label) = 0;

  /// Makes the pages at `address`, from `host::allocate`, what `allocate` would return: zeros that the backend reduces
  /// fastest. That lasts until the result is released. It is collective, and does nothing unless ranks share memory.
  virtual std::shared_ptr<void> share(void* /*address*/, std::size_t /*size_bytes*/) { return nullptr; }

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }
  /// Only `LocalWork::copy_on` may be called outside an `op::Compute`.
  [[nodiscard]] const LocalWork& local_work() const { return local_work_; }
  /// These count the collectives submitted by this backend, and by the others that share its `Order`.
  [[nodiscard]] std::uint64_t collectives() const { return collectives_; }
  [[nodiscard]] std::uint64_t others_collectives() const { return order_->collectives - collectives_; }

 protected:
  Backend(Context context, Capabilities capabilities, const LocalWork& local_work, std::shared_ptr<Order> order);

  /// Implements `submit`. Under the order's mutex, it records `sign()` in the flight recorder and calls `enqueue`.
  template <class Sign, class Enqueue>
  Ticket record_and_enqueue(const Operation& operation, Sign sign, Enqueue enqueue) {
    context_.failure->refresh_and_check();
    const ProfilerRange range(operation.label);
    return context_.or_fail([&] {
      const std::lock_guard lock(order_->mutex);
      const Signature signature = sign();
      const Label label = context_.recorder->note(context_.comm_id, operation.label, signature,
                                                  is_collective(signature.kind), capabilities_.shares_order);
      const Ticket ticket = enqueue(signature, label);
      const bool uncounted = operation.is<op::Compute>() || operation.is<op::StepToken>() ||
                             (operation.is<op::Norm>() && context_.size == 1);
      if (!uncounted) {
        ++collectives_;
        ++order_->collectives;
      }
      return ticket;
    });
  }
  /// Implements `allocate`. It calls `obtain` for at least 1 byte, and makes the memory's release wait for operations.
  std::shared_ptr<void> own_memory(std::size_t size_bytes,
                                   const std::function<std::shared_ptr<void>(std::size_t)>& obtain);
  /// A derived destructor calls this first. It waits for the operations, and fails the group during stack unwinding.
  void leave() noexcept;
  [[nodiscard]] const std::shared_ptr<Order>& order() const { return order_; }

 private:
  friend Access;
  friend ReplicaCheck;

  Context context_;
  Capabilities capabilities_;
  const LocalWork& local_work_;
  std::shared_ptr<Order> order_;
  std::atomic<std::uint64_t> collectives_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::once_flag tracked_;
  std::mutex replica_mutex_;
  /// Created on first use and then kept, because freeing device memory synchronises the device.
  std::unique_ptr<ReplicaCheck> replica_check_;
};

/// Gives the library access to the private constructors and members of the public handles.
struct Access {
  static ProcessGroup group(std::shared_ptr<Backend> backend) {
    track(backend);
    return ProcessGroup(std::move(backend));
  }

  static Backend& backend(const ProcessGroup& group) { return *group.backend_; }
  static Work work(std::shared_ptr<Backend> backend, Ticket ticket) {
    track(backend);
    Work work;
    work.backend_ = std::move(backend);
    work.ticket_ = ticket;
    return work;
  }

  static const std::shared_ptr<void>& memory(const Allocation& allocation) { return allocation.memory_; }
  static Allocation allocation(std::shared_ptr<void> memory, std::size_t size_bytes, Device device) {
    Allocation allocation;
    allocation.memory_ = std::move(memory);
    allocation.size_bytes_ = size_bytes;
    allocation.device_ = device;
    return allocation;
  }

 private:
  /// Keeps a forked child from destroying the backend along with its last handle.
  static void track(const std::shared_ptr<Backend>& backend) {
    std::call_once(backend->tracked_, [&] { Inheritable::track(backend); });
  }
};

}  // namespace gradsync::detail
