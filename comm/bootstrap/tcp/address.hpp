// Host names, addresses and network interfaces.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradsync::detail::tcp {

struct Address {
  /// A name, or an IPv4 or IPv6 address.
  std::string host{};
  int port = 0;

  /// Returns "host:port", with brackets around an IPv6 address.
  [[nodiscard]] std::string text() const;
};

/// Returns the numeric addresses of `host`, IPv4 first. It blocks, and throws `std::runtime_error` if there are none.
std::vector<std::string> resolve(const std::string& host);

bool is_loopback(const std::string& numeric_address);

struct Interface {
  std::string name;
  std::string address;
};

/// Returns the interface on which this rank should listen for the others: the one that GRADSYNC_SOCKET_IFNAME names,
/// loopback if all ranks are on `one_host`, the one that leads to `known_host` if that is not empty, or else the first
/// that is neither loopback nor a container's bridge. Throws `std::runtime_error` if there is none.
Interface choose_interface(bool one_host, const std::string& known_host);

/// Returns a text that is equal for processes that share a kernel and a network namespace, and so a loopback.
std::string host_identity();

}  // namespace gradsync::detail::tcp
