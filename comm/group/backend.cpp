#include "comm/group/backend.hpp"

#include "comm/base/profiler_range.hpp"
#include "comm/base/reject.hpp"
#include "comm/device/device_checks.hpp"
#include "comm/group/replica_check.hpp"

namespace gradsync::detail {
namespace {

/// Memory that is released only after the operations that may be using it.
class GroupMemory : public Inheritable {
 public:
  GroupMemory(std::shared_ptr<void> memory, Backend& group)
      : memory_(std::move(memory)), group_(group.weak_from_this()), failure_(group.context().failure) {}
  ~GroupMemory() {
    if (const auto alive = group_.lock()) alive->quiesce();
    if (failure_->memory_at_risk()) keep_forever(memory_);
  }
  GroupMemory(const GroupMemory&) = delete;
  GroupMemory& operator=(const GroupMemory&) = delete;

  [[nodiscard]] void* data() const { return memory_.get(); }

 private:
  std::shared_ptr<void> memory_;
  std::weak_ptr<Backend> group_;
  std::shared_ptr<Failure> failure_;
};

}  // namespace

Backend::Backend(Context context, std::shared_ptr<Order> order)
    : context_(std::move(context)), order_(std::move(order)) {}
Backend::~Backend() = default;

bool Backend::captures(const char* call, Stream stream) const {
  if (!is_captured(context_.device, stream)) return false;
  if (const char* reason = why_not_captured())
    reject("{}: this cannot be captured in a CUDA graph, because {}", call, reason);
  return true;
}

void Backend::forbid_capture(const char* call, Stream stream) const {
  if (captures(call, stream))
    reject("{}: this cannot be captured in a CUDA graph, because the host waits for it", call);
}

std::optional<Divergence> Backend::compare_replicas(const Operation& operation) {
  const std::lock_guard lock(replica_mutex_);
  if (!replica_check_) replica_check_ = std::make_unique<ReplicaCheck>(*this);
  return replica_check_->compare(operation);
}

Ticket Backend::submit(const Operation& operation) {
  require_running(operation.label.what);
  context_.failure->refresh_and_check();
  const ProfilerRange range(operation.label);
  return context_.or_fail([&] {
    const std::lock_guard lock(turn());
    const Signature signature = sign(operation);
    const Label label = context_.recorder->note(context_.comm_id, operation.label, signature,
                                                is_collective(operation.kind), shares_order());
    const Ticket ticket = enqueue(operation, label, signature);
    const Kind kind = operation.kind;
    if (!is_local(kind) && kind != Kind::token && (kind != Kind::norm || context_.size > 1)) {
      ++collectives_;
      ++order_->operations;
    }
    return ticket;
  });
}

std::uint64_t Backend::others_collectives() const { return order_->operations - collectives_; }

void Backend::leave() noexcept {
  // The other ranks have not seen this exception, and would go on waiting for this one.
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    context_.failure->record({fmt::format("rank {} is leaving because of an exception, which destroyed its {}",
                                          context_.rank, context_.comm_id == 0 ? "group" : "Reducer"),
                              {context_.rank}});
  }
  quiesce();
  check_graphs_gone();
  context_.recorder->close_communicator(context_.comm_id);
}

std::shared_ptr<void> Backend::allocate(std::size_t size_bytes, Memory memory) {
  require_running("allocate");
  context_.failure->refresh_and_check();
  auto owner = context_.or_fail([&] { return obtain(std::max<std::size_t>(size_bytes, 1), memory); });
  const auto held = std::make_shared<GroupMemory>(std::move(owner), *this);
  Inheritable::track(held);
  return {held, held->data()};
}

void Access::track(const std::shared_ptr<Backend>& backend) {
  std::call_once(backend->tracked_, [&] { Inheritable::track(backend); });
}

ProcessGroup Access::group(std::shared_ptr<Backend> backend) {
  track(backend);
  return ProcessGroup(std::move(backend));
}

Backend& Access::backend(const ProcessGroup& group) { return *group.backend_; }

Work Access::work(std::shared_ptr<Backend> backend, Ticket ticket) {
  track(backend);
  Work work;
  work.backend_ = std::move(backend);
  work.ticket_ = ticket;
  return work;
}

Allocation Access::allocation(std::shared_ptr<void> memory, std::size_t size_bytes, Device device) {
  Allocation allocation;
  allocation.memory_ = std::move(memory);
  allocation.size_bytes_ = size_bytes;
  allocation.device_ = device;
  return allocation;
}

}  // namespace gradsync::detail
