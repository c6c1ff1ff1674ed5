#include "comm/bootstrap/tcp/address.hpp"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>

#include "comm/base/hash.hpp"
#include "comm/bootstrap/tcp/asio.hpp"

namespace gradsync::detail::tcp {
namespace {

bool is_ipv4(const std::string& address) { return address.find(':') == std::string::npos; }

/// Returns the addresses of the interfaces that are up, IPv4 first.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw std::system_error(errno, std::generic_category(), "getifaddrs");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    // This fails for what is not an IP address. A link-local address has a zone, which means nothing to another host.
    if (getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
        std::ranges::count(text, '%') == 0) {
      found.push_back({entry->ifa_name, text.data()});
    }
  }
  std::ranges::stable_partition(found, is_ipv4, &Interface::address);
  return found;
}

/// Returns this host's address on the route to `host`, or an empty string. Connecting a UDP socket sends nothing.
std::string source_address(const std::string& host) try {
  asio::io_context io;
  asio::ip::udp::socket socket(io);
  socket.connect({asio::ip::make_address(resolve(host).front()), 1});
  return socket.local_endpoint().address().to_string();
} catch (const std::runtime_error&) {
  return {};
}

}  // namespace

std::string Address::text() const {
  return is_ipv4(host) ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::vector<std::string> resolve(const std::string& host) {
  asio::io_context io;
  asio::error_code error;
  std::vector<std::string> addresses;
  using Resolver = asio::ip::tcp::resolver;
  for (const auto& entry : Resolver(io).resolve(host, "0", Resolver::numeric_service, error))
    addresses.push_back(entry.endpoint().address().to_string());
  if (addresses.empty()) throw std::runtime_error(fmt::format("the name \"{}\" does not resolve", host));
  std::ranges::stable_partition(addresses, is_ipv4);
  return addresses;
}

bool is_loopback(const std::string& numeric_address) { return asio::ip::make_address(numeric_address).is_loopback(); }

Interface choose_interface(bool one_host, const std::string& known_host) {
  const std::vector<Interface> all = list_interfaces();
  const auto first = [&](auto suits, const std::string& problem) {
    const auto found = std::ranges::find_if(all, suits);
    if (found == all.end()) throw std::runtime_error(problem);
    return *found;
  };
  if (const char* name = std::getenv("GRADSYNC_SOCKET_IFNAME"); name != nullptr && *name != '\0') {
    return first(
        [&](const Interface& one) { return one.name == name; },
        fmt::format("GRADSYNC_SOCKET_IFNAME is \"{}\", but no interface of that name is up with an address", name));
  }
  if (one_host)
    return first([](const Interface& one) { return is_loopback(one.address); }, "the loopback interface is down");
  const auto routed = std::ranges::find(all, known_host.empty() ? "" : source_address(known_host), &Interface::address);
  if (routed != all.end() && !is_loopback(routed->address)) return *routed;
  return first(
      [](const Interface& one) {
        return !is_loopback(one.address) && !one.name.starts_with("docker") && !one.name.starts_with("virbr");
      },
      "no network interface leads to the other hosts; name one in GRADSYNC_SOCKET_IFNAME");
}

std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unreadable;
  const std::string network = std::filesystem::read_symlink("/proc/self/ns/net", unreadable);
  // Machines that were cloned while running have one boot id, so the name counts too.
  std::array<char, NI_MAXHOST> name{};
  gethostname(name.data(), name.size() - 1);
  return fmt::format("{:016x}", hash_text(boot + network + name.data()));
}

}  // namespace gradsync::detail::tcp
