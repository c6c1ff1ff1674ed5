#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "comm/bootstrap/tcp/address.hpp"

namespace gradsync::detail::tcp {

/// TCP connections that carry *frames*, each a 32-bit length and that many bytes, and the thread that serves them.
///
/// Whoever connects is a stranger until it is admitted. A stranger's frames must be short, and only a limited number of
/// strangers may wait, the oldest making room for a new one. A connection that breaks a limit is closed.
class EventLoop {
 public:
  using Id = std::uint64_t;
  using Frame = std::shared_ptr<const std::string>;

  static constexpr std::size_t kMostStrangerBytes = 512;
  static constexpr std::size_t kMostStrangers = 256;

  /// These are called on the loop's thread, and must not throw or block.
  struct Handlers {
    std::function<void(Id)> accepted;
    std::function<void(Id, std::string frame)> received;
    /// This is called once for every connection, also for one that could not be made. `error` is an errno, or 0.
    std::function<void(Id, int error)> closed;
  };

  struct Limits {
    std::size_t frame_bytes = 0;
    /// How much may wait to be sent to a peer that is not reading.
    std::size_t queued_bytes = 0;
  };

  /// Listens on `address`, whose host is numeric. Throws `std::system_error`.
  EventLoop(const Address& address, Limits limits, Handlers handlers);
  /// Closes all connections at once. No handler is called afterwards.
  ~EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  /// Starts the thread, and so the calls of the handlers.
  void start();
  [[nodiscard]] int port() const;

  // Any thread may call these, and none blocks. A connection that has closed is ignored.

  /// Frames may be sent at once. The host is numeric.
  Id connect(const Address& address);
  void send(Id id, Frame frame);
  void send(Id id, std::string frame) { send(id, std::make_shared<const std::string>(std::move(frame))); }
  /// Reads no more from the connection, and closes it when its frames have been sent.
  void hang_up(Id id);
  /// Whether all frames have been handed to the kernel, or dropped.
  [[nodiscard]] bool flushed() const;

  /// Only a handler may call this.
  void admit(Id id);

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace gradsync::detail::tcp
