#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/bootstrap/links.hpp"
#include "comm/bootstrap/tcp/event_loop.hpp"

namespace gradsync::detail::tcp {

/// `Links` over TCP. Each rank listens, and connects to another when it first sends to it, unless that one has
/// connected first. A connection begins with the job's secret and the caller's rank, and is answered with a welcome.
///
/// The kernel closes a process's sockets however it ends. So a connection that closes after its welcome and without a
/// goodbye means that the rank is dead. A host that vanishes closes nothing, and is found by the timeout.
class Mesh final : public Links {
 public:
  /// Listens on a free port of the numeric address `host`.
  Mesh(const std::string& host, int rank, int size, std::string secret);
  ~Mesh() override;

  [[nodiscard]] int port() const { return loop_.port(); }
  void set_address(int peer, Address address);
  /// Connects now, so that the death of either rank is seen by the other.
  void connect(int peer);
  /// Returns nothing while the connection to `peer` is being made, and then 0 or the errno with which that failed.
  std::optional<int> connect_status(int peer);

  void send(int peer, const std::shared_ptr<const std::string>& bytes) override;
  std::vector<Packet> receive() override;
  bool flushed() override { return loop_.flushed(); }
  void say_goodbye() override;

 private:
  struct Peer {
    std::optional<Address> address{};
    /// The one connection on which this rank sends to the peer, which keeps its messages in order.
    std::optional<EventLoop::Id> sending{};
    std::optional<int> connect_status{};
    bool said_goodbye = false;
  };

  struct Link {
    int peer = 0;
    bool welcomed = false;
  };

  /// Returns the connection to send on, if there is one or the address is known.
  std::optional<EventLoop::Id> link_to(int peer);
  void greeted(EventLoop::Id id, std::string_view greeting);
  void received(EventLoop::Id id, std::string frame);
  void closed(EventLoop::Id id, int error);

  int rank_;
  std::string secret_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::map<EventLoop::Id, Link> links_;
  std::vector<Packet> inbox_;
  bool leaving_ = false;
  EventLoop loop_;
};

}  // namespace gradsync::detail::tcp
