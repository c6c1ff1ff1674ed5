#include "comm/rpc/client.hpp"

#include <algorithm>

#include "comm/rpc/device_map.hpp"

namespace gradsync::detail::remote {

void Client::require_worker(std::string_view what, int worker) const {
  if (worker < 0 || worker >= settings_.size()) {
    reject("{}: there is no worker {}, only {} in all", what, worker, settings_.size());
  }
}

void Client::map_devices(int worker, DeviceMap map) {
  require_worker("map_devices", worker);
  require_reversible(map);
  const std::lock_guard lock(mutex_);
  maps_[worker] = std::move(map);
}

DeviceMap Client::map_to(int worker) const {
  const std::lock_guard lock(mutex_);
  const auto found = maps_.find(worker);
  return found == maps_.end() ? DeviceMap() : found->second;
}

Clock::time_point Client::deadline_for(std::optional<Timeout> timeout) const {
  const auto now = Clock::now();
  const Server::CurrentRequest* current_request = server_.current_request();
  if (timeout || current_request == nullptr) return now + checked_timeout(timeout.value_or(settings_.timeout));
  // A nested call times out before its parent, so that the error names the real straggler.
  const Clock::duration left = std::max(current_request->deadline - now, Clock::duration(0));
  return now + left - std::min<Clock::duration>(left / 8, std::chrono::milliseconds(250));
}

std::shared_ptr<Call> Client::call(CallSpec spec) {
  require_worker("call", spec.worker);
  server_.start();
  Tracker* const tracker = marshaller_.tracker();
  const ContextRef context = tracker == nullptr || spec.internal ? ContextRef() : tracker->record_call(spec.worker);
  const Server::CurrentRequest* current_request = server_.current_request();
  auto made = std::make_shared<Call>(0, spec.handler, Route{spec.worker, spec.map, context}, Clock::now(),
                                     spec.deadline, std::move(spec.on_done), !spec.internal);
  Packet packet{.peer = spec.worker,
                .envelope = {.handler = std::move(spec.handler),
                             .internal = spec.internal,
                             .depth = current_request == nullptr ? 0 : current_request->depth + (spec.internal ? 0 : 1),
                             .map = spec.map,
                             .context = context},
                .deadline = spec.deadline};
  marshaller_.describe(packet, spec.request, spec.map, context);
  if (std::optional<Fault> known_failure = add(made)) {
    finish(made->id, {.fault = std::move(known_failure)});
  } else {
    send(*made, std::move(packet), std::move(spec.request.tensors));
  }
  return made;
}

std::optional<Fault> Client::add(const std::shared_ptr<Call>& call) {
  const std::lock_guard lock(mutex_);
  if (closed_) reject("the agent has been shut down");
  call->id = ++calls_made_;
  calls_.emplace_hint(calls_.end(), call->id, call);
  deadlines_.emplace_hint(deadlines_.end(), call->deadline, call->id);
  const auto departure = departures_.find(call->route.peer);
  return failure_ || departure == departures_.end() ? failure_ : departure->second;
}

void Client::send(Call& call, Packet packet, std::vector<Tensor> tensors) {
  Envelope& envelope = packet.envelope;
  try {
    if (!envelope.internal &&
        !flow_control_.acquire(call.id, packet.peer, envelope.depth, envelope.size_bytes(), call.deadline)) {
      return expire(call);
    }
    call.waits_for_room = false;
    // Tensors are copied only after flow control has admitted the request, so that the window bounds the copies too.
    marshaller_.stage(packet, std::move(tensors));
  } catch (const std::exception& error) {
    flow_control_.release(call.id);
    const std::string text = fmt::format("{} could not send the call of {:?}: {}", settings_.name(settings_.rank),
                                         call.handler, error.what());
    return finish(call.id, {.fault = Fault{text, settings_.rank}});
  }
  envelope.call = call.id;
  envelope.left_us = std::chrono::ceil<std::chrono::microseconds>(call.deadline - Clock::now()).count();
  outbox_.send(std::move(packet));
}

const Delivery& Client::wait(const Call& call) {
  while (call.reply.wait_until(call.deadline) != std::future_status::ready) {
    // The progress thread also expires calls, but it may be stuck inside MPI or CUDA.
    if (Clock::now() >= call.deadline) {
      expire(call);
      break;
    }
  }
  return call.reply.get();
}

void Client::receive(Packet packet) {
  const Envelope& envelope = packet.envelope;
  flow_control_.release(envelope.call);
  if (envelope.kind == Envelope::Kind::reply) finish(envelope.call, marshaller_.unpack(packet));
  if (envelope.kind == Envelope::Kind::fault) finish(envelope.call, {.fault = envelope.fault});
}

void Client::finish(std::uint64_t id, Delivery delivery) {
  std::unique_lock lock(mutex_);
  const auto entry = calls_.extract(id);
  if (entry.empty()) return;
  Call& call = *entry.mapped();
  deadlines_.erase({call.deadline, id});
  last_active_ = Clock::now();
  lock.unlock();
  call.promise.set_value(std::move(delivery));
  if (call.on_done) std::exchange(call.on_done, {})(call.reply.get());
}

void Client::expire_overdue() {
  const auto now = Clock::now();
  for (std::unique_lock lock(mutex_); !deadlines_.empty() && deadlines_.begin()->first <= now; lock.lock()) {
    const std::shared_ptr<Call> overdue = calls_.at(deadlines_.begin()->second);
    lock.unlock();
    expire(*overdue);
  }
}

void Client::expire(const Call& call) {
  const int callee = call.route.peer;
  const auto time_out = [&](int culprit, std::string_view cause) {
    const std::string text =
        fmt::format("the call of {:?} timed out after {:.3g} s: {} {}", call.handler,
                    std::chrono::duration<double>(call.deadline - call.made).count(), settings_.name(culprit), cause);
    finish(call.id, {.fault = Fault{text, culprit, true}});
  };
  // The caller and the progress thread may both expire a call, but only the first could withdraw its staged request.
  std::call_once(call.expiry, [&] {
    if (outbox_.withdraw(callee, call.id)) {
      flow_control_.release(call.id);
      time_out(settings_.rank, "has not sent it, because the stream of one of its tensors is still busy");
    } else if (!call.waits_for_room) {
      time_out(callee, "has not answered");
    } else if (outbox_.has_staged(callee, Envelope::Kind::request)) {
      time_out(settings_.rank, "has not sent it, because earlier calls wait for a stream that is still busy");
    } else {
      time_out(callee, "has not answered the earlier calls that fill `max_in_flight_bytes`, so it was not sent");
    }
  });
}

void Client::abort_calls(std::unique_lock<std::mutex> lock, const Fault& fault, std::optional<int> worker) {
  std::vector<std::uint64_t> ids;
  for (const auto& [id, call] : calls_) {
    if (!worker || call->route.peer == *worker) ids.push_back(id);
  }
  lock.unlock();
  for (const std::uint64_t id : ids) finish(id, {.fault = fault});
  for (int callee = 0; callee < settings_.size(); ++callee) {
    if (!worker || callee == *worker) flow_control_.close(callee);
  }
}

void Client::fail_calls_to(const Fault& departure) {
  std::unique_lock lock(mutex_);
  departures_.emplace(departure.worker, departure);
  abort_calls(std::move(lock), departure, departure.worker);
}

void Client::fail_all(const Fault& failure) {
  std::unique_lock lock(mutex_);
  failure_ = failure;
  abort_calls(std::move(lock), failure);
}

void Client::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  abort_calls(std::move(lock),
              {fmt::format("the agent of {} has been shut down", settings_.name(settings_.rank)), settings_.rank});
}

Client::Status Client::status() const {
  const std::lock_guard lock(mutex_);
  return {calls_made_, deadlines_.empty() ? nullptr : calls_.at(deadlines_.rbegin()->second), last_active_, failure_};
}

}  // namespace gradsync::detail::remote
