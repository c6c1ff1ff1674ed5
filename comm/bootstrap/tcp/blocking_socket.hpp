#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "comm/base/clock.hpp"
#include "comm/bootstrap/tcp/address.hpp"

namespace gradsync::detail::tcp {

/// A client's TCP connection. Every call throws `std::system_error` if the connection fails, closes (ECONNRESET) or is
/// still waiting at `deadline` (ETIMEDOUT). It cannot be used after that.
class BlockingSocket {
 public:
  /// Tries each address of the host in turn. Throws `std::runtime_error` if it has none.
  BlockingSocket(const Address& address, Clock::time_point deadline);
  ~BlockingSocket();
  BlockingSocket(const BlockingSocket&) = delete;
  BlockingSocket& operator=(const BlockingSocket&) = delete;

  void write(std::string_view bytes, Clock::time_point deadline);
  std::string read(std::size_t size_bytes, Clock::time_point deadline);

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace gradsync::detail::tcp
