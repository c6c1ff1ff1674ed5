#include <fmt/format.h>

#include <tuple>

#include "comm/log.hpp"
#include "comm/refuse.hpp"
#include "comm/rpc/core.hpp"

namespace gradsync::detail::remote {

void Core::shut_down(std::optional<Timeout> timeout) {
  const Timeout limit = checked_timeout(timeout.value_or(settings_.timeout));
  if (serving().core == this) refuse("shutdown: a handler cannot call it, since it would wait for itself");
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(ending_, true)) return;
    shutdown_timeout_ = limit;
    last_reassured_ = Clock::now();
  }
  try {
    start();
    wait_for_all();
  } catch (const std::exception& error) {
    announce(Envelope::Kind::gone, error.what());
    close(false);
    throw;
  }
  // The others end after the same round, and must not take this worker for one that has left.
  std::unique_lock lock(mutex_);
  const std::vector<int> gone = farewell_.gone();
  const std::optional<Fault> loss = gone.empty() ? std::nullopt : farewell_.loss_of(gone[0]);
  lock.unlock();
  close(!loss);
  if (loss) throw GroupError("shutdown failed: " + loss->text, gone);
}

void Core::shut_down_quietly() noexcept {
  try {
    std::uncaught_exceptions() > 0 ? walk_out("an exception has destroyed its agent") : shut_down();
  } catch (const std::exception& error) {
    Log(rank(), {}).warn("{}", error.what());
  }
}

void Core::walk_out(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(ending_, true)) return;
  }
  announce(Envelope::Kind::gone, reason);
  close(false);
}

void Core::wait_for_all() {
  std::unique_lock lock(mutex_);
  const auto wait_until = [&](const auto& ready) {
    for (const Backoff backoff; !ready(); lock.lock()) {
      if (failure_) throw GroupError(failure_->text, {rank()});
      const Clock::time_point now = Clock::now();
      if (now >= std::max(last_active_, last_reassured_) + shutdown_timeout_ && now >= busy_until()) time_out();
      lock.unlock();
      backoff.pause();
    }
  };
  std::optional<std::uint64_t> calls_told;
  for (bool anyone_made_calls = true; anyone_made_calls;) {
    wait_until([&] { return calls_.empty() && unanswered_.empty(); });
    const bool made_calls = std::exchange(calls_told, calls_made_) != calls_made_;
    said_quiet_ = true;
    last_reassured_ = Clock::now();
    lock.unlock();
    announce(made_calls ? Envelope::Kind::quiet_again : Envelope::Kind::quiet_still);
    lock.lock();
    wait_until([&] { return farewell_.unheard().empty(); });
    anyone_made_calls = farewell_.end_round() || made_calls;
    said_quiet_ = !anyone_made_calls;
  }
}

// A call may have a longer limit than shutdown has. The second is for the progress thread to notice that it is over.
Clock::time_point Core::busy_until() const {
  Clock::time_point until = unanswered_.empty() ? Clock::time_point() : unanswered_.rbegin()->first;
  for (const auto& [id, call] : calls_) until = std::max(until, call->deadline + std::chrono::seconds(1));
  return until;
}

// Under the lock, so that no such notice follows this worker's last word.
void Core::reassure() {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  const std::optional<Timeout> patience = farewell_.patience();
  if (said_quiet_ || closed_ || !patience || now < last_reassuring_ + (*patience / 4)) return;
  if (last_active_ < last_reassuring_ && busy_until() < now) return;
  last_reassuring_ = now;
  for (const int peer : farewell_.waiting()) wire_->send({peer, {.kind = Envelope::Kind::at_work}});
}

void Core::time_out() const {
  const auto error = [&](const std::string& cause, std::vector<int> culprits) {
    return TimeoutError(fmt::format("shutdown timed out after {:g} s: {}", seconds(shutdown_timeout_), cause),
                        std::move(culprits));
  };
  if (!calls_.empty()) {
    const Call& call = *calls_.begin()->second;
    throw error(fmt::format("{} has not answered the call of {:?}", name(call.route.peer), call.handler),
                {call.route.peer});
  }
  if (!unanswered_.empty())
    throw error(fmt::format("{} is still in {:?}", name(rank()), unanswered_.begin()->second), {rank()});
  const std::vector<int> late = farewell_.unheard();
  const std::string more = late.size() > 1 ? fmt::format(" and {} more", late.size() - 1) : "";
  throw error(fmt::format("still waiting for {}{}", name(late.at(0)), more), late);
}

void Core::announce(Envelope::Kind kind, const std::string& reason) {
  for (int peer = 0; peer < std::ssize(names()); ++peer) {
    if (peer != rank())
      send({peer, {.kind = kind, .bytes = reason, .left_us = std::chrono::microseconds(shutdown_timeout_).count()}});
  }
}

void Core::hear(int peer, const Envelope& notice) {
  std::unique_lock lock(mutex_);
  if (notice.kind != Envelope::Kind::gone) last_reassured_ = Clock::now();
  if (notice.kind == Envelope::Kind::at_work) return;
  if (notice.kind != Envelope::Kind::gone) {
    return farewell_.hear_quiet(peer, notice.kind == Envelope::Kind::quiet_again, Timeout(notice.left_us / 1000));
  }
  const Fault loss{fmt::format("{} is gone: {}", name(peer), notice.bytes), peer};
  farewell_.hear_gone(loss);
  lock.unlock();
  for (const auto& call : calls_where([&](const Call& one) { return one.route.peer == peer; }))
    finish(call->id, {.fault = loss});
}

void Core::close(bool clean) {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    clean = clean && !has_strays_;
  }
  const Fault closing{fmt::format("the agent of {} has been shut down", name(rank())), rank()};
  for (const auto& call : calls_where([](const Call&) { return true; })) finish(call->id, {.fault = closing});
  if (Tracker* const tracker = tracker_; tracker != nullptr) tracker->forget_all();
  threads_.close(Clock::now() + kGrace);
  std::ignore = poll_until(Clock::now() + std::chrono::seconds(1), [&] { return wire_->flushed(); });
  stopping_ = true;
  std::ignore = run_until(Clock::now() + kGrace, [self = shared_from_this(), clean] {
    self->progress_.join();
    self->wire_->close(clean);
  });
  // What the handlers hold may hold this core.
  std::unique_lock lock(mutex_);
  const auto dropped = std::tuple(std::exchange(services_, {}), std::exchange(staged_, {}), std::exchange(early_, {}));
  lock.unlock();
}

}  // namespace gradsync::detail::remote
