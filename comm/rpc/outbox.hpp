#pragma once

#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <tuple>

#include "comm/rpc/transport.hpp"

namespace gradsync::detail::remote {

/// Every packet leaves through here. One that is complete goes to the wire on the sender's thread. One that waits for
/// copies from a device is *staged*, and the progress thread sends it once they are done. Thread-safe.
class Outbox : public std::enable_shared_from_this<Outbox> {
 public:
  explicit Outbox(Transport& transport) : transport_(transport) {}

  /// Wakes the progress thread. An error of the wire is kept for `flush`.
  void send(Packet packet) noexcept;
  /// Takes back a request that is still staged, and returns whether there was one.
  bool withdraw(int callee, std::uint64_t call);
  [[nodiscard]] bool has_staged(int peer, Envelope::Kind kind) const;
  /// Drops the staged packets, and later ones.
  void close();

  /// Sends the staged packets that have become complete. Throws what any earlier send has met.
  void flush();
  /// Sleeps until there is something to do, for `limit` at most. Returns whether there is.
  bool wait_for_work(Clock::duration limit);

 private:
  /// The peer, the kind and the call.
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
