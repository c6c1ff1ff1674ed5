#include <fmt/format.h>

#include <tuple>

#include "comm/refuse.hpp"
#include "comm/rpc/core.hpp"

namespace gradsync::detail::remote {

void Core::shut_down() {
  if (serving().core == this) refuse("shutdown: a handler cannot call it, since it would wait for itself");
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(ending_, true)) return;
    last_heard_ = Clock::now();
  }
  try {
    start();
    wait_for_all();
  } catch (const std::exception& error) {
    announce(Envelope::Kind::gone, error.what());
    close(false);
    throw;
  }
  close(true);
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
      if (Clock::now() >= last_heard_ + settings_.timeout) time_out();
      lock.unlock();
      backoff.pause();
    }
  };
  std::optional<std::uint64_t> calls_told;
  for (bool anyone_made_calls = true; anyone_made_calls;) {
    wait_until([&] { return calls_.empty() && unanswered_.empty(); });
    const bool made_calls = std::exchange(calls_told, calls_made_) != calls_made_;
    lock.unlock();
    announce(made_calls ? Envelope::Kind::quiet_again : Envelope::Kind::quiet_still);
    lock.lock();
    wait_until([&] { return farewell_.unheard().empty(); });
    anyone_made_calls = farewell_.end_round() || made_calls;
  }
  if (const std::vector<int> gone = farewell_.gone(); !gone.empty()) {
    throw GroupError("shutdown failed: " + farewell_.loss_of(gone[0]).value_or(Fault()).text, gone);
  }
}

void Core::time_out() const {
  const auto error = [&](const std::string& cause, std::vector<int> culprits) {
    return TimeoutError(fmt::format("shutdown timed out after {:g} s: {}", seconds(settings_.timeout), cause),
                        std::move(culprits));
  };
  if (!calls_.empty()) {
    const Call& call = *calls_.begin()->second;
    throw error(fmt::format("{} has not answered the call of {:?}", name(call.route.peer), call.handler),
                {call.route.peer});
  }
  if (!unanswered_.empty())
    throw error(fmt::format("{} is still in {:?}", name(rank()), unanswered_.front()), {rank()});
  const std::vector<int> late = farewell_.unheard();
  const std::string more = late.size() > 1 ? fmt::format(" and {} more", late.size() - 1) : "";
  throw error(fmt::format("still waiting for {}{}", name(late.at(0)), more), late);
}

void Core::announce(Envelope::Kind kind, const std::string& reason) {
  for (int peer = 0; peer < std::ssize(names()); ++peer) {
    if (peer != rank()) send({peer, {.kind = kind, .bytes = reason}});
  }
}

void Core::hear(int peer, const Envelope& notice) {
  std::unique_lock lock(mutex_);
  if (notice.kind != Envelope::Kind::gone)
    return farewell_.hear_quiet(peer, notice.kind == Envelope::Kind::quiet_again);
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
