// What calling and serving share: messages into packets and back, and the progress thread.
#include "comm/rpc/core.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <algorithm>

#include "comm/operation.hpp"
#include "comm/refuse.hpp"
#include "comm/rpc/device_map.hpp"
#include "comm/rpc/disposal.hpp"

namespace gradsync::detail::remote {

using namespace std::chrono_literals;

namespace {

bool is_filled(const Packet& packet) {
  return std::ranges::all_of(packet.parts, [](const Part& part) { return part.filling.expired(); });
}

}  // namespace

std::shared_ptr<Core> Core::open(std::unique_ptr<Wire> wire, Settings settings) {
  auto core = std::make_shared<Core>(std::move(wire), std::move(settings));
  core->progress_ = std::thread([core] { core->make_progress(); });
  return core;
}

Core::Core(std::unique_ptr<Wire> wire, Settings settings)
    : settings_(std::move(settings)),
      wire_(std::move(wire)),
      sites_(settings_.timeout),
      threads_(settings_.threads),
      farewell_(settings_.rank, static_cast<int>(settings_.names.size())) {}

std::string Core::name(int worker) const {
  const std::string& given = names().at(static_cast<std::size_t>(worker));
  return given.empty() ? fmt::format("rank {}", worker) : fmt::format("worker {:?} (rank {})", given, worker);
}

void Core::attach(std::unique_ptr<Tracker> tracker) {
  const std::lock_guard lock(mutex_);
  require_open();
  if (own_tracker_) refuse("this agent has an autograd::Engine already");
  own_tracker_ = std::move(tracker);
  tracker_ = own_tracker_.get();
}

Core::Serving& Core::serving() {
  thread_local Serving current;
  return current;
}

void Core::require_worker(std::string_view call, int worker) const {
  if (worker < 0 || worker >= std::ssize(names())) {
    refuse("{}: there is no worker {}, only {} in all", call, worker, names().size());
  }
}

void Core::require_open() const {
  if (closed_) refuse("the agent has been shut down");
}

void Core::load(Packet& packet, Message message, const DeviceMap& map, Scope scope) {
  Envelope& envelope = packet.envelope;
  envelope.bytes = std::move(message.bytes);
  for (Tensor& tensor : message.tensors) {
    const Buffer& buffer = tensor.buffer;
    const std::optional<Device> device = destination(map, buffer.device);
    if (!device) {
      refuse("tensor {} of the {} {} is on {}, which the caller's device map leaves out", envelope.tensors.size(),
             envelope.kind == Envelope::Kind::request ? "request for" : "reply to", name(packet.peer),
             describe(buffer.device));
    }
    envelope.tensors.push_back({buffer.count, buffer.dtype, *device, std::move(tensor.shape)});
  }
  validate(envelope);
  for (std::size_t index = 0; Tensor & tensor : message.tensors) {
    sites_.admit(fmt::format("tensor {}", index), tensor);
    if (has_owner(tensor)) tensor.owner = Disposal::foreign(std::move(tensor.owner));
    if (tensor.edge.node) {
      Tracker* const tracker = tracker_;
      envelope.tensors[index].origin = tracker == nullptr ? kUntracked : tracker->sending(scope, tensor);
    }
    ++index;
  }
  for (const Tensor& tensor : message.tensors) packet.parts.push_back(sites_.of(tensor.buffer.device).send_off(tensor));
}

Delivery Core::unload(Packet& packet) {
  Delivery delivery{{std::move(packet.envelope.bytes)}};
  try {
    for (std::size_t index = 0; const Description& tensor : packet.envelope.tensors) {
      delivery.message.tensors.push_back(sites_.of(tensor.device).take_in(tensor, packet.parts[index++]));
      delivery.origins.push_back(tensor.origin);
    }
  } catch (const std::exception& error) {
    return {.fault = Fault{
                fmt::format("{} could not take in a tensor from {}: {}", name(rank()), name(packet.peer), error.what()),
                rank()}};
  }
  return delivery;
}

void Core::send(Packet packet) {
  const bool filled = is_filled(packet);
  std::list<Packet> waiting;
  try {
    filled ? wire_->send(std::move(packet)) : waiting.push_back(std::move(packet));
  } catch (...) {
    fail(Fault::caught(rank()));
  }
  {
    const std::lock_guard lock(mutex_);
    if (!closed_) staged_.splice(staged_.end(), waiting);
    nudged_ = true;
  }
  nudge_.notify_one();
}

void Core::make_progress() {
  pthread_setname_np(pthread_self(), "gradsync-calls");
  try {
    Disposal disposal;
    Clock::time_point next_expiry;
    for (Backoff backoff; !stopping_;) {
      if (turn() || wire_->busy()) backoff = {};
      if (const auto now = Clock::now(); now >= next_expiry) {
        for (const auto& late : calls_where([&](const Call& call) { return call.deadline <= now; })) expire(*late);
        reassure();
        next_expiry = now + 10ms;
      }
      if (auto owners = disposal.take(); !owners.empty()) threads_.run(kDisposalLane, [held = std::move(owners)] {});
      const Clock::duration sleep = backoff.sleep();
      if (sleep == 0ns) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      if (sleep > 0ns) nudge_.wait_for(lock, sleep, [&] { return nudged_; });
      if (std::exchange(nudged_, false)) backoff = {};
    }
  } catch (...) {
    fail(Fault::caught(rank()));
  }
}

bool Core::turn() {
  sites_.sweep();
  std::list<Packet> filled;
  {
    const std::lock_guard lock(mutex_);
    for (auto packet = staged_.begin(); packet != staged_.end();) {
      if (const auto one = packet++; is_filled(*one)) filled.splice(filled.end(), staged_, one);
    }
  }
  for (Packet& packet : filled) wire_->send(std::move(packet));

  std::vector<Packet> arrived = wire_->poll([&](const Description& tensor) {
    try {
      return sites_.of(tensor.device).landing(tensor.size_bytes());
    } catch (const std::exception&) {
      // The elements have to be taken off the wire all the same. `unload` meets the cause again, and fails the call.
      return sites_.of(Device::host()).landing(tensor.size_bytes());
    }
  });
  for (Packet& packet : arrived) take(std::move(packet));
  return !filled.empty() || !arrived.empty();
}

void Core::take(Packet packet) {
  Envelope& envelope = packet.envelope;
  switch (envelope.kind) {
    case Envelope::Kind::request: {
      const auto left = std::chrono::microseconds(std::clamp<std::int64_t>(envelope.left_us, 0, std::int64_t{1} << 50));
      Delivery delivery = unload(packet);
      return admit({packet.peer, std::move(envelope), std::move(delivery), Clock::now() + left});
    }
    case Envelope::Kind::reply: return finish(envelope.call, unload(packet));
    case Envelope::Kind::fault: return finish(envelope.call, {.fault = envelope.fault});
    default: return hear(packet.peer, envelope);
  }
}

void Core::fail(const Fault& fault) {
  const Fault named{fmt::format("the agent of {} has failed: {}", name(rank()), fault.text), rank()};
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = named;
  }
  for (const auto& call : calls_where([](const Call&) { return true; })) finish(call->id, {.fault = named});
}

}  // namespace gradsync::detail::remote
