#include "comm/rpc/server.hpp"

#include <algorithm>

#include "comm/device/device_checks.hpp"
#include "comm/rpc/device_map.hpp"
#include "comm/rpc/flow_control.hpp"

namespace gradsync::detail::remote {

thread_local Server::CurrentRequest Server::this_thread;

void Server::open(const std::shared_ptr<void>& agent) {
  agent_ = agent;
  threads_->open();
}

void Server::handle(std::string name, rpc::Handler handler) {
  if (!handler) reject("handle: the handler for {:?} is empty", name);
  if (name.size() > rpc::kMostNameBytes) reject("handle: the name is longer than {} bytes", rpc::kMostNameBytes);
  for (const auto& [device, stream] : current_streams()) require_plain_stream("handle", device, stream);
  add_service(false, std::move(name), {std::move(handler), current_streams(), chosen_device()});
}

void Server::handle_internal(std::string name, int queue, rpc::Handler handler) {
  add_service(true, std::move(name), {std::move(handler), {}, {}, queue});
}

void Server::add_service(bool internal, std::string name, Service service) {
  const auto shared = std::make_shared<const Service>(std::move(service));
  const std::lock_guard lock(mutex_);
  if (closed_) reject("the agent has been shut down");
  const auto [entry, fresh] = services_.emplace(std::pair(internal, std::move(name)), shared);
  if (!fresh) reject("handle: there is a handler for {:?} already", entry->first.second);
}

void Server::start() {
  if (started_ || started_.exchange(true)) return;
  for (int caller = 0; caller < settings_.size(); ++caller) dispatch(caller);
}

const Server::CurrentRequest* Server::current_request() const {
  return this_thread.server == this ? &this_thread : nullptr;
}

void Server::receive(Packet packet) {
  const std::chrono::microseconds left(std::clamp<std::int64_t>(packet.envelope.left_us, 0, std::int64_t{1} << 50));
  Delivery delivery = marshaller_.unpack(packet);
  const auto now = Clock::now();
  auto request = std::make_shared<Incoming>(packet.peer, std::move(packet.envelope), std::move(delivery), now + left);
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    last_active_ = now;
    deadlines_.insert(request->deadline);
    Backlog& backlog = callers_[packet.peer].backlogs[backlog_of(request->envelope)];
    backlog.requests.push_back(std::move(request));
  }
  dispatch(packet.peer);
}

void Server::dispatch(int caller) {
  while (const std::shared_ptr<Incoming> request = take_next(caller)) {
    int queue = HandlerThreads::kInternalQueue;
    if (request->service) queue = request->envelope.internal ? request->service->queue : request->envelope.depth;
    try {
      threads_->run(queue, [this, agent = agent_.lock(), request] { serve(*request); });
    } catch (...) {
      answer(*request, fault_for(*request));
    }
  }
}

std::shared_ptr<Server::Incoming> Server::take_next(int caller) {
  const std::lock_guard lock(mutex_);
  const auto found = callers_.find(caller);
  if (!started_ || found == callers_.end()) return nullptr;
  const bool has_room = found->second.unsent_reply_bytes < settings_.max_in_flight_bytes;
  for (auto& [depth, backlog] : found->second.backlogs) {
    if (backlog.requests.empty() || (depth >= 0 && (!has_room || backlog.dispatched >= settings_.threads))) continue;
    std::shared_ptr<Incoming> request = std::move(backlog.requests.front());
    backlog.requests.pop_front();
    ++backlog.dispatched;
    const auto service = services_.find({request->envelope.internal, request->envelope.handler});
    if (service != services_.end()) request->service = service->second;
    return request;
  }
  return nullptr;
}

void Server::serve(Incoming& request) {
  std::unique_lock lock(mutex_);
  const auto running = running_.insert(running_.end(), {&request, Clock::now()});
  lock.unlock();
  // Internal handlers set this too, so that calls made by autograd nodes inherit the pass's deadline and depth.
  this_thread = {this, request.deadline, request.envelope.depth};
  Packet reply;
  try {
    reply = run_handler(request);
  } catch (...) {
    reply = fault_for(request);
  }
  this_thread = {};
  answer(request, std::move(reply));
  lock.lock();
  running_.erase(running);
  lock.unlock();
  dispatch(request.caller);
}

Packet Server::run_handler(Incoming& request) {
  const Envelope& envelope = request.envelope;
  Delivery delivery = std::move(request.delivery);
  // Internal requests run even after their deadline, because some of them release resources.
  if (!envelope.internal && Clock::now() >= request.deadline) {
    throw rpc::CallTimeout("the call timed out before its handler could start", settings_.rank);
  }
  if (!request.service) reject("no such handler has been registered");
  if (delivery.fault) delivery.fault->raise();
  const Route route{request.caller, reversed(envelope.map), envelope.context};
  Tracker* const tracker = marshaller_.tracker();
  if (route.context.id != 0 && tracker == nullptr) reject("it was called in a context, but has no autograd::Engine");
  const std::shared_ptr<void> in_context = route.context.id == 0 ? nullptr : tracker->enter(route.context);

  // The streams need not be restored: this thread belongs to the agent, and every handler sets its own.
  current_streams() = request.service->streams;
  Message arguments = envelope.internal ? std::move(delivery.message) : marshaller_.accept(std::move(delivery), route);
  Packet reply{request.caller, {.kind = Envelope::Kind::reply, .call = envelope.call}};
  devices_.of(request.service->device).run_on_device([&] {
    Message results = request.service->handler({std::move(arguments), request.caller});
    marshaller_.describe(reply, results, route.map_to_peer, route.context);
    marshaller_.stage(reply, std::move(results.tensors));
  });
  return reply;
}

Packet Server::fault_for(const Incoming& request) const {
  const Envelope& envelope = request.envelope;
  Fault fault = Fault::caught(settings_.rank);
  if (!envelope.internal) {
    fault.text = fmt::format("{:?} failed on {}: {}", envelope.handler, settings_.name(settings_.rank), fault.text);
  }
  return {request.caller, {.kind = Envelope::Kind::fault, .call = envelope.call, .fault = std::move(fault)}};
}

void Server::answer(const Incoming& request, Packet reply) {
  const int caller = request.caller;
  // Small replies are not counted, since the caller's flow control counts each request as at least that size.
  if (const std::size_t size_bytes = reply.envelope.size_bytes(); size_bytes > kMinRequestBytes) {
    reply.on_sent = std::make_shared<OnRelease>([this, caller, size_bytes] {
      std::unique_lock lock(mutex_);
      callers_[caller].unsent_reply_bytes -= size_bytes;
      lock.unlock();
      dispatch(caller);
    });
    const std::lock_guard lock(mutex_);
    callers_[caller].unsent_reply_bytes += size_bytes;
  }
  outbox_.send(std::move(reply));
  const std::lock_guard lock(mutex_);
  --callers_[caller].backlogs[backlog_of(request.envelope)].dispatched;
  deadlines_.erase(deadlines_.find(request.deadline));
}

void Server::report_long_handlers() {
  const auto long_ago = Clock::now() - std::chrono::milliseconds(500);
  std::vector<Packet> notices;
  {
    const std::lock_guard lock(mutex_);
    for (Running& handler : running_) {
      if (handler.since > long_ago) break;
      const Incoming& request = *handler.request;
      if (request.envelope.internal || std::exchange(handler.reported, true)) continue;
      notices.push_back({request.caller, {.kind = Envelope::Kind::running, .call = request.envelope.call}});
    }
  }
  for (Packet& notice : notices) outbox_.send(std::move(notice));
}

void Server::dispose_of(std::vector<std::shared_ptr<void>> owners) {
  if (!owners.empty()) threads_->run(HandlerThreads::kDisposalQueue, [held = std::move(owners)] {});
}

void Server::close() {
  std::list<std::shared_ptr<Incoming>> requests;
  std::unique_lock lock(mutex_);
  closed_ = true;
  // The handlers are dropped to break a reference cycle, since what they capture may keep the agent alive.
  const auto services = std::exchange(services_, {});
  for (auto& [rank, caller] : callers_) {
    for (auto& [depth, backlog] : caller.backlogs) requests.splice(requests.end(), backlog.requests);
  }
  lock.unlock();
  threads_->close(Clock::now() + kGrace);
}

Server::Status Server::status() const {
  const std::lock_guard lock(mutex_);
  return {deadlines_.empty() ? std::nullopt : std::optional(*deadlines_.rbegin()), last_active_};
}

std::optional<Fault> Server::stall_reason() const {
  const std::lock_guard lock(mutex_);
  if (!running_.empty()) {
    const std::string& handler = running_.front().request->envelope.handler;
    return Fault{fmt::format("{} is still in {:?}", settings_.name(settings_.rank), handler), settings_.rank};
  }
  for (const auto& [rank, caller] : callers_) {
    if (caller.unsent_reply_bytes < settings_.max_in_flight_bytes) continue;
    if (outbox_.has_staged(rank, Envelope::Kind::reply)) {
      return Fault{settings_.name(settings_.rank) + " has replies that wait for a busy stream", settings_.rank};
    }
    return Fault{settings_.name(rank) + " does not receive its replies", rank};
  }
  return std::nullopt;
}

}  // namespace gradsync::detail::remote
