#pragma once

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <tuple>

#include "comm/rpc/transport.hpp"

namespace gradsync::detail::remote {

/// All packets are sent through here. Most go straight to the transport, on the calling thread. A packet that waits for
/// device-to-host copies is *staged*, and the progress thread sends it once they have finished. Thread-safe.
class Outbox : public std::enable_shared_from_this<Outbox> {
 public:
  explicit Outbox(Transport& transport) : transport_(transport) {}

  /// Sends or stages the packet, and wakes the progress thread. A transport error is saved for `flush` to throw.
  void send(Packet packet) noexcept;
  /// Takes back a request that is still staged, and returns whether there was one.
  bool withdraw(int callee, std::uint64_t call);
  [[nodiscard]] bool has_staged(int peer, Envelope::Kind kind) const;
  /// Drops the staged packets, and any that are staged later.
  void close();

  /// Sends the staged packets whose copies have finished. Rethrows the error of any earlier `send`.
  void flush();
  /// Sleeps until a packet is sent or its copies finish, but at most for `limit`. Returns whether either happened.
  bool wait_for_work(Clock::duration limit);

 private:
  /// A staged packet is identified by its peer, its kind and its call id.
  using Key = std::tuple<int, Envelope::Kind, std::uint64_t>;

  void stage(Packet packet);

  Transport& transport_;
  mutable std::mutex mutex_;
  std::condition_variable woken_;
  bool has_work_ = false;
  bool closed_ = false;
  std::map<Key, Packet> staged_;
  std::vector<Key> complete_;
  std::exception_ptr error_;
};

}  // namespace gradsync::detail::remote
