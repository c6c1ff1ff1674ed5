#include <fmt/format.h>

#include <algorithm>

#include "comm/refuse.hpp"
#include "comm/rpc/core.hpp"
#include "comm/rpc/device_map.hpp"

namespace gradsync::detail::remote {

void Core::map_devices(int worker, DeviceMap map) {
  require_worker("map_devices", worker);
  require_reversible(map);
  for (const rpc::DevicePair& pair : map) sites_.of(pair.from);
  const std::lock_guard lock(mutex_);
  maps_[worker] = std::move(map);
}

DeviceMap Core::map_to(int worker) const {
  const std::lock_guard lock(mutex_);
  const auto found = maps_.find(worker);
  return found == maps_.end() ? DeviceMap() : found->second;
}

Clock::time_point Core::deadline_for(std::optional<Timeout> timeout) const {
  const auto now = Clock::now();
  if (timeout || serving().core != this) return now + checked_timeout(timeout.value_or(settings_.timeout));
  // The innermost call times out first, so the error that comes back names the worker that is really late.
  const Clock::duration left = std::max(serving().deadline - now, Clock::duration(0));
  return now + left - std::min<Clock::duration>(left / 8, std::chrono::milliseconds(250));
}

std::shared_ptr<Call> Core::call(Order order) {
  require_worker("call", order.worker);
  start();
  Tracker* const tracker = tracker_;
  const Scope scope = tracker == nullptr || order.internal ? Scope() : tracker->contact(order.worker);
  auto made = std::make_shared<Call>(0, order.handler, Route{order.worker, order.map, scope}, Clock::now(),
                                     order.deadline, std::move(order.on_done));
  Packet packet{order.worker,
                {.handler = std::move(order.handler),
                 .internal = order.internal,
                 .depth = serving().core == this ? serving().depth + (order.internal ? 0 : 1) : 0,
                 .left_us = std::chrono::ceil<std::chrono::microseconds>(made->deadline - made->made).count(),
                 .map = order.map,
                 .scope = scope}};
  load(packet, std::move(order.request), order.map, scope);

  std::unique_lock lock(mutex_);
  require_open();
  made->id = packet.envelope.call = ++calls_made_;
  calls_.emplace(made->id, made);
  const std::optional<Fault> hopeless = failure_ ? failure_ : farewell_.loss_of(order.worker);
  lock.unlock();
  hopeless ? finish(made->id, {.fault = hopeless}) : send(std::move(packet));
  return made;
}

const Delivery& Core::wait(const Call& call) {
  // The progress thread may be stuck in a vendor's library.
  if (call.reply.wait_until(call.deadline) != std::future_status::ready) expire(call);
  return call.reply.get();
}

Message Core::accept(Delivery delivery, const Route& route) {
  if (delivery.fault) delivery.fault->raise();
  Tracker* const tracker = tracker_;
  for (std::size_t index = 0; Tensor & tensor : delivery.message.tensors) {
    sites_.to_current_stream(tensor);
    const std::uint64_t origin = delivery.origins[index++];
    if (origin != kNoGradient && tracker != nullptr) tensor.edge = tracker->received(route, origin, tensor);
  }
  return std::move(delivery.message);
}

void Core::finish(std::uint64_t id, Delivery delivery) {
  std::unique_lock lock(mutex_);
  const auto entry = calls_.extract(id);
  if (entry.empty()) return;
  last_active_ = Clock::now();
  lock.unlock();
  Call& call = *entry.mapped();
  call.promise.set_value(std::move(delivery));
  if (call.on_done) std::exchange(call.on_done, {})(call.reply.get());
}

void Core::expire(const Call& call) {
  std::list<Packet> unsent;
  {
    const std::lock_guard lock(mutex_);
    has_strays_ = true;
    const auto request = std::ranges::find_if(staged_, [&](const Packet& packet) {
      return packet.envelope.kind == Envelope::Kind::request && packet.envelope.call == call.id;
    });
    if (request != staged_.end()) unsent.splice(unsent.end(), staged_, request);
  }
  const int late = unsent.empty() ? call.route.peer : rank();
  const std::string text = fmt::format(
      "the call of {:?} timed out after {:.3g} s: {} {}", call.handler,
      std::chrono::duration<double>(call.deadline - call.made).count(), name(late),
      unsent.empty() ? "has not answered" : "has not sent it, because the stream of one of its tensors is still busy");
  finish(call.id, {.fault = Fault{text, late, true}});
}

std::vector<std::shared_ptr<Call>> Core::calls_where(const std::function<bool(const Call&)>& chosen) const {
  std::vector<std::shared_ptr<Call>> found;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, call] : calls_) {
    if (chosen(*call)) found.push_back(call);
  }
  return found;
}

}  // namespace gradsync::detail::remote
