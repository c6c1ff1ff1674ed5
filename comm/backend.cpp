#include "comm/backend.hpp"

#include "comm/device_checks.hpp"
#include "comm/profiler_range.hpp"
#include "comm/refuse.hpp"
#include "comm/replica_check.hpp"

namespace gradsync::detail {

Backend::Backend(Context context, std::shared_ptr<Order> order)
    : context_(std::move(context)), order_(std::move(order)) {}
Backend::~Backend() = default;

bool Backend::captures(const char* call, Stream stream) const {
  if (!is_captured(context_.device, stream)) return false;
  if (const char* reason = why_not_captured())
    refuse("{}: this cannot be captured in a CUDA graph, because {}", call, reason);
  return true;
}

void Backend::forbid_capture(const char* call, Stream stream) const {
  if (captures(call, stream))
    refuse("{}: this cannot be captured in a CUDA graph, because the host waits for it", call);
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
    const Label label = context_.recorder->note(context_.lane, operation.label, signature,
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
                                          context_.rank, context_.lane == 0 ? "group" : "Reducer"),
                              {context_.rank}});
  }
  quiesce();
  check_graphs_gone();
  context_.recorder->close_lane(context_.lane);
}

std::shared_ptr<void> Backend::allocate(std::size_t size_bytes, Memory memory) {
  require_running("allocate");
  context_.failure->refresh_and_check();
  auto owner = context_.or_fail([&] { return obtain(std::max<std::size_t>(size_bytes, 1), memory); });
  void* data = owner.get();
  return {data, [owner = std::move(owner), group = weak_from_this(), failure = context_.failure](void*) mutable {
            if (const auto alive = group.lock()) alive->quiesce();
            if (failure->memory_at_risk()) keep_forever(owner);
            owner.reset();
          }};
}

ProcessGroup Access::group(std::shared_ptr<Backend> backend) { return ProcessGroup(std::move(backend)); }

Backend& Access::backend(const ProcessGroup& group) { return *group.backend_; }

Work Access::work(std::shared_ptr<Backend> backend, Ticket ticket) {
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
