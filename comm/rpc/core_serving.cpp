#include <fmt/format.h>

#include "comm/device_checks.hpp"
#include "comm/refuse.hpp"
#include "comm/rpc/core.hpp"
#include "comm/rpc/device_map.hpp"

namespace gradsync::detail::remote {

void Core::handle(std::string name, rpc::Handler handler) {
  if (!handler) refuse("handle: the handler for {:?} is empty", name);
  if (name.size() > rpc::kMostNameBytes) refuse("handle: the name is longer than {} bytes", rpc::kMostNameBytes);
  for (const auto& [device, stream] : current_streams()) require_plain_stream("handle", device, stream);
  add_service(false, std::move(name), {std::move(handler), current_streams(), chosen_device()});
}

void Core::handle_internal(std::string name, int lane, rpc::Handler handler) {
  add_service(true, std::move(name), {std::move(handler), {}, {}, lane});
}

void Core::add_service(bool internal, std::string name, Service service) {
  const auto shared = std::make_shared<const Service>(std::move(service));
  const std::lock_guard lock(mutex_);
  require_open();
  const auto [entry, fresh] = services_.emplace(std::pair(internal, std::move(name)), shared);
  if (!fresh) refuse("handle: there is a handler for {:?} already", entry->first.second);
}

void Core::start() {
  if (started_) return;
  std::unique_lock lock(mutex_);
  started_ = true;
  std::vector<Visit> early = std::exchange(early_, {});
  lock.unlock();
  for (Visit& visit : early) admit(std::move(visit));
}

void Core::admit(Visit visit) {
  const Envelope& envelope = visit.envelope;
  std::unique_lock lock(mutex_);
  last_active_ = Clock::now();
  if (!started_) return early_.push_back(std::move(visit));
  const auto found = services_.find({envelope.internal, envelope.handler});
  const std::shared_ptr<const Service> service = found == services_.end() ? nullptr : found->second;
  const auto entry = unanswered_.emplace(visit.deadline, envelope.handler);
  lock.unlock();

  int lane = kQuickLane;
  if (service) lane = envelope.internal ? service->lane : envelope.depth;
  threads_.run(lane, [self = shared_from_this(), service, entry, own = std::move(visit)]() mutable {
    self->serve(own, service.get());
    const std::lock_guard again(self->mutex_);
    self->unanswered_.erase(entry);
  });
}

void Core::serve(Visit& visit, const Service* service) {
  const Envelope& envelope = visit.envelope;
  // Its caller has given up. The library's own requests clean up, so they are never too late.
  if (Clock::now() >= visit.deadline && !envelope.internal) return;
  // The calls that an internal handler's nodes make are nested in whatever made that request.
  serving() = {this, visit.deadline, envelope.depth};
  try {
    send(answer(visit, service));
  } catch (...) {
    Fault fault = Fault::caught(rank());
    if (!envelope.internal)
      fault.text = fmt::format("{:?} failed on {}: {}", envelope.handler, name(rank()), fault.text);
    send({visit.caller, {.kind = Envelope::Kind::fault, .call = envelope.call, .fault = std::move(fault)}});
  }
  serving() = {};
}

Packet Core::answer(Visit& visit, const Service* service) {
  const Envelope& envelope = visit.envelope;
  if (service == nullptr) refuse("no such handler has been registered");
  if (visit.delivery.fault) visit.delivery.fault->raise();
  Packet reply{visit.caller, {.kind = Envelope::Kind::reply, .call = envelope.call}};
  const Route route{visit.caller, reversed(envelope.map), envelope.scope};
  Tracker* const tracker = tracker_;
  if (route.scope.id != 0 && tracker == nullptr) refuse("it was called in a context, but has no autograd::Engine");
  const std::shared_ptr<void> in_scope = route.scope.id == 0 ? nullptr : tracker->enter(route.scope);

  // The thread is the agent's own, and the next handler sets them anew.
  current_streams() = service->streams;
  Message request = envelope.internal ? std::move(visit.delivery.message) : accept(std::move(visit.delivery), route);
  sites_.of(service->device).visit([&] {
    load(reply, service->handler({std::move(request), visit.caller}), route.back, route.scope);
  });
  return reply;
}

}  // namespace gradsync::detail::remote
