#include "comm/rpc/termination.hpp"

#include <algorithm>

namespace gradsync::detail::remote {

void TerminationDetector::wait_for_all(Timeout timeout) {
  const auto restart_timeout = [&](bool idle) {
    const std::lock_guard lock(mutex_);
    last_heard_ = Clock::now();
    reported_idle_ = idle;
  };
  restart_timeout(false);
  std::optional<std::uint64_t> calls_reported;
  for (bool anyone_made_calls = true; anyone_made_calls;) {
    std::optional<std::uint64_t> calls_made;
    wait_until([&] { return (calls_made = calls_made_if_idle()).has_value(); }, timeout);
    const bool made_calls = std::exchange(calls_reported, calls_made) != calls_made;
    restart_timeout(true);
    announce({.kind = made_calls ? Envelope::Kind::idle_after_calls : Envelope::Kind::still_idle,
              .left_us = std::chrono::microseconds(timeout).count()});
    wait_until([&] { return stragglers().empty(); }, timeout);
    anyone_made_calls = end_round(made_calls);
  }
}

// If the count of calls has not changed, the client stayed idle, so it and the server were idle at the same moment.
std::optional<std::uint64_t> TerminationDetector::calls_made_if_idle() const {
  const Client::Status before = client_.status();
  if (before.last_due || server_.status().last_due || client_.status().calls_made != before.calls_made) return {};
  return before.calls_made;
}

bool TerminationDetector::end_round(bool made_calls) {
  const std::lock_guard lock(mutex_);
  for (Peer& peer : peers_) {
    if (peer.rounds.empty()) continue;
    made_calls = made_calls || peer.rounds.front();
    peer.rounds.pop_front();
  }
  reported_idle_ = !made_calls;
  return made_calls;
}

TerminationDetector::Load TerminationDetector::load() const {
  const Client::Status calls = client_.status();
  const Server::Status requests = server_.status();
  Load load{std::max(calls.last_active, requests.last_active), requests.last_due.value_or(Clock::time_point())};
  // The extra second lets the progress thread notice that the call is overdue.
  if (calls.last_due) load.busy_until = std::max(load.busy_until, calls.last_due->deadline + std::chrono::seconds(1));
  return load;
}

void TerminationDetector::wait_until(const std::function<bool()>& ready, Timeout timeout) {
  for (const Backoff backoff; !ready(); backoff.pause()) {
    if (const auto failure = client_.status().failure) throw GroupError(failure->text, {settings_.rank});
    const Clock::time_point now = Clock::now();
    const Load own = load();
    std::unique_lock lock(mutex_);
    const bool overdue = now >= std::max(own.last_active, last_heard_) + timeout && now >= own.busy_until;
    lock.unlock();
    if (overdue) throw_if_stalled(timeout);
  }
}

void TerminationDetector::throw_if_stalled(Timeout timeout) const {
  const auto error = [&](const std::string& cause, std::vector<int> culprits) {
    return TimeoutError(fmt::format("shutdown timed out after {:g} s: {}", seconds(timeout), cause),
                        std::move(culprits));
  };
  // The progress thread expires every call at its deadline, so an overdue call is its fault and not the callee's.
  if (const auto call = client_.status().last_due) {
    throw error(fmt::format("the progress thread of {} is stuck, in the call of {:?}", settings_.name(settings_.rank),
                            call->handler),
                {settings_.rank});
  }
  if (const auto stall_reason = server_.stall_reason()) throw error(stall_reason->text, {stall_reason->worker});
  const std::vector<int> missing = stragglers();
  if (missing.empty()) return;
  const std::string more = missing.size() > 1 ? fmt::format(" and {} more", missing.size() - 1) : "";
  throw error(fmt::format("still waiting for {}{}", settings_.name(missing[0]), more), missing);
}

void TerminationDetector::require_nobody_gone() const {
  const std::vector<int> gone = others_where([](const Peer& peer) { return peer.departure.has_value(); });
  const std::lock_guard lock(mutex_);
  for (const Peer& peer : peers_) {
    if (peer.departure && !gone.empty()) throw GroupError("shutdown failed: " + peer.departure->text, gone);
  }
}

void TerminationDetector::leave(const std::string& reason) {
  announce({.kind = Envelope::Kind::gone, .bytes = reason});
}

void TerminationDetector::announce(const Envelope& notice) {
  for (int peer = 0; peer < settings_.size(); ++peer) {
    if (peer != settings_.rank) outbox_.send({peer, notice});
  }
}

void TerminationDetector::receive(int peer, const Envelope& notice) {
  std::unique_lock lock(mutex_);
  Peer& sender = peers_[static_cast<std::size_t>(peer)];
  if (notice.kind == Envelope::Kind::gone) {
    const Fault departure{fmt::format("{} is gone: {}", settings_.name(peer), notice.bytes), peer};
    sender.departure = departure;
    lock.unlock();
    return client_.fail_calls_to(departure);
  }
  last_heard_ = Clock::now();
  if (notice.kind == Envelope::Kind::heartbeat) return;
  sender.rounds.push_back(notice.kind == Envelope::Kind::idle_after_calls);
  const Timeout its_timeout(notice.left_us / 1000);
  shortest_timeout_ = std::min(shortest_timeout_.value_or(its_timeout), its_timeout);
}

void TerminationDetector::send_heartbeats() {
  const Clock::time_point now = Clock::now();
  const Load own = load();
  {
    const std::lock_guard lock(mutex_);
    if (reported_idle_ || !shortest_timeout_ || now < last_heartbeat_ + (*shortest_timeout_ / 4)) return;
    if (own.last_active < last_heartbeat_ && own.busy_until < now) return;
    last_heartbeat_ = now;
  }
  for (const int waiting : others_where([](const Peer& peer) { return !peer.departure && !peer.rounds.empty(); })) {
    outbox_.send({waiting, {.kind = Envelope::Kind::heartbeat}});
  }
}

std::vector<int> TerminationDetector::stragglers() const {
  return others_where([](const Peer& peer) { return !peer.departure && peer.rounds.empty(); });
}

std::vector<int> TerminationDetector::others_where(bool (*chosen)(const Peer&)) const {
  std::vector<int> workers;
  const std::lock_guard lock(mutex_);
  for (int worker = 0; const Peer& peer : peers_) {
    if (worker != settings_.rank && chosen(peer)) workers.push_back(worker);
    ++worker;
  }
  return workers;
}

}  // namespace gradsync::detail::remote
