#include "comm/bootstrap/tcp/blocking_socket.hpp"

#include <optional>

#include "comm/bootstrap/tcp/asio.hpp"

namespace gradsync::detail::tcp {

struct BlockingSocket::State {
  /// Calls `start` with a completion handler, and waits until that has been called.
  template <class Start>
  void await(Clock::time_point deadline, Start start) {
    std::optional<asio::error_code> outcome;
    start([&](const asio::error_code& error, const auto& /*result*/) { outcome = error; });
    io.restart();
    do {
      io.run_for(std::chrono::milliseconds(100));
    } while (!outcome && Clock::now() < deadline);
    if (!outcome) {
      socket.close();
      io.run();
    }
    const asio::error_code error = outcome.value_or(asio::error::operation_aborted);
    if (error == asio::error::operation_aborted) throw std::system_error(ETIMEDOUT, std::generic_category());
    if (error) throw std::system_error(error == asio::error::eof ? ECONNRESET : error.value(), std::generic_category());
  }

  asio::io_context io{1};
  asio::ip::tcp::socket socket{io};
};

BlockingSocket::BlockingSocket(const Address& address, Clock::time_point deadline) : state_(std::make_unique<State>()) {
  std::vector<asio::ip::tcp::endpoint> endpoints;
  for (const std::string& numeric : resolve(address.host))
    endpoints.emplace_back(asio::ip::make_address(numeric), static_cast<std::uint16_t>(address.port));
  asio::ip::tcp::socket& socket = state_->socket;
  state_->await(deadline, [&](auto done) { asio::async_connect(socket, endpoints, done); });
  // On one host, a client that keeps trying a free port is at last given that port, and so connects to itself.
  if (socket.local_endpoint() == socket.remote_endpoint()) {
    socket.set_option(asio::socket_base::linger(true, 0));
    throw std::system_error(ECONNREFUSED, std::generic_category());
  }
  socket.set_option(asio::ip::tcp::no_delay(true));
}

BlockingSocket::~BlockingSocket() = default;

void BlockingSocket::write(std::string_view bytes, Clock::time_point deadline) {
  state_->await(deadline, [&](auto done) { asio::async_write(state_->socket, asio::buffer(bytes), done); });
}

std::string BlockingSocket::read(std::size_t size_bytes, Clock::time_point deadline) {
  std::string bytes(size_bytes, '\0');
  state_->await(deadline, [&](auto done) { asio::async_read(state_->socket, asio::buffer(bytes), done); });
  return bytes;
}

}  // namespace gradsync::detail::tcp
