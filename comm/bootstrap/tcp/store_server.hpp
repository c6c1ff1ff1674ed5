#pragma once

#include <memory>

#include "comm/bootstrap/tcp/address.hpp"
#include "comm/bootstrap/tcp/store_protocol.hpp"

namespace gradsync::detail::tcp {

struct RunningServer {
  /// The server stops when this is released, except in a forked child.
  std::shared_ptr<void> owner;
  int port = 0;
};

/// Serves `job`'s store on `address` alone. Throws `std::runtime_error`, with the reason, if it cannot listen there.
RunningServer serve_store(const Address& address, const Job& job);

}  // namespace gradsync::detail::tcp
