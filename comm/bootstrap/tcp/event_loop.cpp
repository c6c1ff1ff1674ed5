#include "comm/bootstrap/tcp/event_loop.hpp"

#include <pthread.h>

#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <thread>

#include "comm/bootstrap/tcp/asio.hpp"
#include "comm/bootstrap/tcp/close_on_fork.hpp"

namespace gradsync::detail::tcp {
namespace {

using Tcp = asio::ip::tcp;

Tcp::endpoint endpoint_of(const Address& address) {
  return {asio::ip::make_address(address.host), static_cast<std::uint16_t>(address.port)};
}

void throw_if(const asio::error_code& error) {
  if (error) throw std::system_error(error.value(), std::generic_category());
}

}  // namespace

// Each completion starts the next operation, which Asio never completes from within that call.
// NOLINTBEGIN(misc-no-recursion)

/// Only the loop's thread uses this, except for its atomics and `post`.
class EventLoop::State {
 public:
  State(const Address& address, Limits limits, Handlers handlers) : limits_(limits), handlers_(std::move(handlers)) {
    asio::error_code error;
    const Tcp::endpoint endpoint = endpoint_of(address);
    throw_if(acceptor_.open(endpoint.protocol(), error));
    listening_.emplace(acceptor_.native_handle());
    throw_if(acceptor_.set_option(Tcp::acceptor::reuse_address(true), error));
    throw_if(acceptor_.bind(endpoint, error));
    throw_if(acceptor_.listen(Tcp::acceptor::max_listen_connections, error));
    port = acceptor_.local_endpoint().port();
    accept();
  }

  void stop() {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  void start() {
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "gradsync-tcp");
      io_.run();
    });
  }

  template <class Call>
  void post(Call call) {
    asio::post(io_, std::move(call));
  }

  void connect(Id id, const Tcp::endpoint& endpoint) {
    const auto connection = connections_[id] = std::make_shared<Connection>(id, Tcp::socket(io_));
    asio::error_code error;
    if (connection->socket.open(endpoint.protocol(), error)) return close(connection, error);
    connection->guard.emplace(connection->socket.native_handle());
    connection->socket.async_connect(endpoint, [this, connection](const asio::error_code& outcome) {
      outcome ? close(connection, outcome) : begin(connection);
    });
  }

  void send(Id id, Frame frame) {
    const Shared connection = find(id);
    if (!connection || connection->broken) {
      --unsent;
      return;
    }
    connection->queued_bytes += frame->size() + sizeof(std::uint32_t);
    connection->queue.push_back(std::move(frame));
    connection->queued_bytes > limits_.queued_bytes ? close(connection, {}) : write(connection);
  }

  void hang_up(Id id) {
    const Shared connection = find(id);
    if (!connection) return;
    connection->hanging_up = true;
    write(connection);
  }

  void admit(Id id) { strangers_.erase(id); }

  int port = 0;
  std::atomic<Id> last_id = 0;
  std::atomic<std::size_t> unsent = 0;

 private:
  struct Connection {
    Connection(Id number, Tcp::socket opened) : id(number), socket(std::move(opened)) {}

    Id id;
    Tcp::socket socket;
    std::optional<CloseOnFork> guard;
    std::uint32_t incoming_bytes = 0;
    std::string incoming;
    std::uint32_t outgoing_bytes = 0;
    std::deque<Frame> queue;
    std::size_t queued_bytes = 0;
    /// Whether it is connected, and no write is in progress.
    bool writable = false;
    bool hanging_up = false;
    bool broken = false;
  };
  using Shared = std::shared_ptr<Connection>;

  Shared find(Id id) {
    const auto found = connections_.find(id);
    return found == connections_.end() ? nullptr : found->second;
  }

  void accept() {
    acceptor_.async_accept([this](const asio::error_code& error, Tcp::socket socket) {
      if (error) {
        // The process has probably run out of descriptors.
        drop_oldest_stranger();
        retry_.expires_after(std::chrono::milliseconds(10));
        return retry_.async_wait([this](const asio::error_code&) { accept(); });
      }
      if (strangers_.size() >= kMostStrangers) drop_oldest_stranger();
      const Id id = ++last_id;
      const auto connection = connections_[id] = std::make_shared<Connection>(id, std::move(socket));
      connection->guard.emplace(connection->socket.native_handle());
      strangers_.insert(id);
      handlers_.accepted(id);
      begin(connection);
      accept();
    });
  }

  void drop_oldest_stranger() {
    if (!strangers_.empty()) close(find(*strangers_.begin()), {});
  }

  void begin(const Shared& connection) {
    asio::error_code ignored;
    std::ignore = connection->socket.set_option(Tcp::no_delay(true), ignored);
    connection->writable = true;
    write(connection);
    read(connection);
  }

  void read(const Shared& connection) {
    const auto on_body = [this, connection](const asio::error_code& error, std::size_t) {
      if (error) return close(connection, error);
      if (connection->hanging_up || !connection->guard) return;
      handlers_.received(connection->id, std::move(connection->incoming));
      // What the handler has asked for comes first, since that may be to hang up.
      post([this, connection] { read(connection); });
    };
    const auto on_length = [this, connection, on_body](const asio::error_code& error, std::size_t) {
      const std::size_t most = strangers_.contains(connection->id) ? kMostStrangerBytes : limits_.frame_bytes;
      if (error || connection->incoming_bytes > most) return close(connection, error);
      connection->incoming.assign(connection->incoming_bytes, '\0');
      asio::async_read(connection->socket, asio::buffer(connection->incoming), on_body);
    };
    asio::async_read(connection->socket, asio::buffer(&connection->incoming_bytes, sizeof(std::uint32_t)), on_length);
  }

  void write(const Shared& connection) {
    if (!connection->writable) return;
    if (connection->queue.empty()) return connection->hanging_up ? close(connection, {}) : void();
    connection->writable = false;
    const Frame frame = connection->queue.front();
    connection->outgoing_bytes = static_cast<std::uint32_t>(frame->size());
    const std::array<asio::const_buffer, 2> parts{asio::buffer(&connection->outgoing_bytes, sizeof(std::uint32_t)),
                                                  asio::buffer(*frame)};
    asio::async_write(connection->socket, parts,
                      [this, connection, frame](const asio::error_code& error, std::size_t n) {
                        // The peer's last frames may still be unread, so it is left to the reader to close the
                        // connection.
                        if (error || connection->broken)
                          return connection->hanging_up ? close(connection, error) : drop_queue(*connection);
                        connection->queued_bytes -= n;
                        connection->queue.pop_front();
                        --unsent;
                        connection->writable = true;
                        write(connection);
                      });
  }

  void drop_queue(Connection& connection) {
    connection.broken = true;
    connection.writable = false;
    unsent -= connection.queue.size();
    connection.queue.clear();
  }

  void close(const Shared& connection, const asio::error_code& error) {
    if (connections_.erase(connection->id) == 0) return;
    strangers_.erase(connection->id);
    drop_queue(*connection);
    connection->guard.reset();
    asio::error_code ignored;
    std::ignore = connection->socket.close(ignored);
    handlers_.closed(connection->id, error == asio::error::eof ? 0 : error.value());
  }

  Limits limits_;
  Handlers handlers_;
  asio::io_context io_{1};
  Tcp::acceptor acceptor_{io_};
  std::optional<CloseOnFork> listening_;
  asio::steady_timer retry_{io_};
  std::map<Id, Shared> connections_;
  std::set<Id> strangers_;
  std::thread thread_;
};

// NOLINTEND(misc-no-recursion)

EventLoop::EventLoop(const Address& address, Limits limits, Handlers handlers)
    : state_(std::make_unique<State>(address, limits, std::move(handlers))) {}

// The handlers use `state_` until the thread has ended, so it is stopped before the pointer changes.
EventLoop::~EventLoop() { state_->stop(); }

void EventLoop::start() { state_->start(); }

int EventLoop::port() const { return state_->port; }

EventLoop::Id EventLoop::connect(const Address& address) {
  const Id id = ++state_->last_id;
  state_->post([state = state_.get(), id, endpoint = endpoint_of(address)] { state->connect(id, endpoint); });
  return id;
}

void EventLoop::send(Id id, Frame frame) {
  ++state_->unsent;
  state_->post([state = state_.get(), id, frame = std::move(frame)] { state->send(id, frame); });
}

void EventLoop::hang_up(Id id) {
  state_->post([state = state_.get(), id] { state->hang_up(id); });
}

bool EventLoop::flushed() const { return state_->unsent == 0; }

void EventLoop::admit(Id id) { state_->admit(id); }

}  // namespace gradsync::detail::tcp
