#include "comm/rpc/outbox.hpp"

#include <thread>
#include <utility>

namespace gradsync::detail::remote {

// A packet must never be destroyed under `mutex_`, since that runs its owners' deleters and its `on_sent`.

void Outbox::send(Packet packet) noexcept {
  std::exception_ptr error;
  try {
    packet.on_copied ? stage(std::move(packet)) : transport_.send(std::move(packet));
  } catch (...) {
    error = std::current_exception();
  }
  {
    const std::lock_guard lock(mutex_);
    if (!error_) error_ = std::move(error);
    has_work_ = true;
  }
  woken_.notify_one();
}

void Outbox::stage(Packet packet) {
  const Key key{packet.peer, packet.envelope.kind, packet.envelope.call};
  const std::shared_ptr<OnRelease> on_copied = std::move(packet.on_copied);
  on_copied->action = [weak = weak_from_this(), key] {
    const auto self = weak.lock();
    if (!self) return;
    const std::lock_guard lock(self->mutex_);
    self->complete_.push_back(key);
    self->has_work_ = true;
    self->woken_.notify_one();
  };
  const std::lock_guard lock(mutex_);
  if (!closed_) staged_.emplace(key, std::move(packet));
}

bool Outbox::withdraw(int callee, std::uint64_t call) {
  std::unique_lock lock(mutex_);
  const auto request = staged_.extract({callee, Envelope::Kind::request, call});
  lock.unlock();
  return !request.empty();
}

bool Outbox::has_staged(int peer, Envelope::Kind kind) const {
  const std::lock_guard lock(mutex_);
  return staged_.lower_bound({peer, kind, 0}) != staged_.upper_bound({peer, kind, ~std::uint64_t{0}});
}

void Outbox::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::exchange(staged_, {});
  lock.unlock();
}

void Outbox::flush() {
  std::vector<Packet> packets;
  {
    const std::lock_guard lock(mutex_);
    if (error_) std::rethrow_exception(error_);
    for (const Key& key : std::exchange(complete_, {})) {
      if (const auto entry = staged_.extract(key)) packets.push_back(std::move(entry.mapped()));
    }
  }
  for (Packet& packet : packets) transport_.send(std::move(packet));
}

bool Outbox::wait_for_work(Clock::duration limit) {
  const bool sleeps = limit > Clock::duration::zero();
  if (!sleeps) std::this_thread::yield();
  std::unique_lock lock(mutex_);
  if (sleeps) woken_.wait_until(lock, Clock::now() + limit, [&] { return has_work_; });
  return std::exchange(has_work_, false);
}

}  // namespace gradsync::detail::remote
