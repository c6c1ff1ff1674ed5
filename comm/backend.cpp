#include "comm/backend.hpp"

namespace gradsync::detail {

Ticket Backend::submit(const Operation& operation) {
  require_running(operation.label.what);
  context_.failure->refresh_and_check();
  const Ticket ticket = context_.or_fail([&] {
    const std::lock_guard lock(turn_);
    const Signature signature = Signature::of(operation);
    return enqueue(operation,
                   context_.recorder->note(context_.lane, operation.label, signature, is_collective(operation.kind)),
                   signature);
  });
  if (operation.kind != Kind::local) collectives_.fetch_add(1, std::memory_order_relaxed);
  return ticket;
}

void Backend::leave() noexcept {
  // The other ranks have not seen this exception, and would go on waiting for this one.
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    context_.failure->record({fmt::format("rank {} is leaving because of an exception, which destroyed its {}",
                                          context_.rank, context_.lane == 0 ? "group" : "Reducer"),
                              {context_.rank}});
  }
  quiesce();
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
