#pragma once

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "comm/rpc/transport.hpp"

namespace gradsync::detail::remote {

/// All packets are sent through here. Most go straight to the transport, on the calling thread. A packet that waits for
/// device-to-host copies is *staged*, and the progress thread sends it once they have finished. Thread-safe.
class Outbox : public std::enable_shared_from_this<Outbox> {
 public:
  explicit Outbox(Transport& transport) : transport_(transport) {}

  /// Sends or stages the packet, and wakes the progress thread. A transport error is saved for `flush` to throw.
  void send(Packet packet) noexcept {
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

  /// Takes back a request that is still staged, and returns whether there was one.
  bool withdraw(int callee, std::uint64_t call) {
    std::unique_lock lock(mutex_);
    const auto request = staged_.extract({callee, Envelope::Kind::request, call});
    lock.unlock();
    return !request.empty();
  }

  [[nodiscard]] bool has_staged(int peer, Envelope::Kind kind) const {
    const std::lock_guard lock(mutex_);
    return staged_.lower_bound({peer, kind, 0}) != staged_.upper_bound({peer, kind, ~std::uint64_t{0}});
  }

  /// Drops the staged packets, and any that are staged later.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    const auto dropped = std::exchange(staged_, {});
    lock.unlock();
  }

  /// Sends the staged packets whose copies have finished. Rethrows the error of any earlier `send`.
  void flush() {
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

  /// Sleeps until a packet is sent or its copies finish, but at most for `limit`. Returns whether either happened.
  bool wait_for_work(Clock::duration limit) {
    const bool sleeps = limit > Clock::duration::zero();
    if (!sleeps) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    if (sleeps) woken_.wait_until(lock, Clock::now() + limit, [&] { return has_work_; });
    return std::exchange(has_work_, false);
  }

 private:
  /// A staged packet is identified by its peer, its kind and its call id.
  using Key = std::tuple<int, Envelope::Kind, std::uint64_t>;

  void stage(Packet packet) {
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

  Transport& transport_;
  /// A packet must never be destroyed under `mutex_`, since that runs its owners' deleters and its `on_sent`.
  mutable std::mutex mutex_;
  std::condition_variable woken_;
  bool has_work_ = false;
  bool closed_ = false;
  std::map<Key, Packet> staged_;
  std::vector<Key> complete_;
  std::exception_ptr error_;
};

}  // namespace gradsync::detail::remote
