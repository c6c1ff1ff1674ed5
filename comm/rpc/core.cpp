#include "comm/rpc/core.hpp"

#include <pthread.h>

#include "comm/base/log.hpp"
#include "comm/rpc/disposal.hpp"

namespace gradsync::detail::remote {

std::shared_ptr<Core> Core::open(std::unique_ptr<Transport> transport, Settings settings) {
  auto core = std::make_shared<Core>(std::move(transport), std::move(settings));
  try {
    core->stop_watcher_ = watch_for_stops();
    core->server_.open(core);
    core->progress_ = std::thread([core] { core->make_progress(); });
  } catch (const std::exception& error) {
    const std::string reason = fmt::format("its agent could not start a thread: {}", error.what());
    core->termination_.leave(reason);
    core->server_.close();
    core->transport_->close();
    throw GroupError(fmt::format("start-up failed on {}: {}", core->name(core->rank()), reason), {core->rank()});
  }
  return core;
}

void Core::make_progress() {
  pthread_setname_np(pthread_self(), "gradsync-rpc");
  try {
    Disposal disposal;
    Clock::time_point next_tick;
    for (Backoff backoff; !stopping_;) {
      if (poll() || transport_->busy()) backoff = {};
      if (const auto now = Clock::now(); now >= next_tick) {
        client_.expire_overdue();
        server_.report_long_handlers();
        termination_.send_heartbeats();
        next_tick = now + std::chrono::milliseconds(10);
      }
      server_.dispose_of(disposal.take());
      if (outbox_->wait_for_work(backoff.sleep())) backoff = {};
    }
  } catch (...) {
    const Fault fault = Fault::caught(rank());
    client_.fail_all({fmt::format("the agent of {} has failed: {}", name(rank()), fault.text), rank()});
    termination_.leave("its agent has failed: " + fault.text);
  }
  transport_->close();
  stopped_.set_value();
}

bool Core::poll() {
  devices_.release_finished();
  outbox_->flush();
  std::vector<Packet> arrived = transport_->poll(
      [&](const TensorInfo& tensor) { return devices_.of(tensor.device).host_buffer(tensor.size_bytes()); });
  for (Packet& packet : arrived) {
    switch (packet.envelope.kind) {
      case Envelope::Kind::request: server_.receive(std::move(packet)); break;
      case Envelope::Kind::reply:
      case Envelope::Kind::fault:
      case Envelope::Kind::running: client_.receive(std::move(packet)); break;
      default: termination_.receive(packet.peer, packet.envelope);
    }
  }
  return !arrived.empty();
}

void Core::shut_down(std::optional<Timeout> timeout) {
  const Timeout limit = checked_timeout(timeout.value_or(settings_.timeout));
  if (server_.current_request() != nullptr)
    reject("shutdown: a handler cannot call it, since it would wait for itself");
  if (ending_.exchange(true)) return;
  try {
    server_.start();
    termination_.wait_for_all(limit);
  } catch (const std::exception& error) {
    termination_.leave(error.what());
    close();
    throw;
  }
  // All workers leave termination detection after the same round, so the others need no notice that this one is gone.
  close();
  termination_.require_nobody_gone();
}

void Core::shut_down_quietly() noexcept {
  try {
    if (std::uncaught_exceptions() == 0) return shut_down();
    if (ending_.exchange(true)) return;
    termination_.leave("an exception has destroyed its agent");
    close();
  } catch (const std::exception& error) {
    Log(rank(), {}).warn("{}", error.what());
  }
}

void Core::close() {
  client_.close();
  if (Tracker* const tracker = marshaller_.tracker(); tracker != nullptr) tracker->release_all();
  server_.close();
  outbox_->close();
  stopping_ = true;
  // The transport closes within `kGrace`, unless the progress thread is stuck inside MPI or CUDA.
  const bool stopped = has_stopped_.wait_until(Clock::now() + (2 * kGrace)) == std::future_status::ready;
  stopped ? progress_.join() : progress_.detach();
  stop_watcher_.reset();
}

}  // namespace gradsync::detail::remote
