// Stubs for the libc calls through which NVIDIA's library inspects the machine. It can load no plugin, and no library
// except the simulated NVML. Every network card that it finds has the loopback address, so InfiniBand and real networks
// are not modelled.
#include <dlfcn.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>

#include "tests/sim/real_nccl/simulated_host.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim::simulated_host {
namespace {

void* open_library(const char* path, int flags) {
  const bool is_nvml = path != nullptr && std::string_view(path).starts_with("libnvidia-ml.so");
  // Other libraries are looked for at a path that does not exist, so that dlerror has a message to return.
  return dlopen(path == nullptr || is_nvml ? nullptr : "/not on the simulated host", flags);
}

void* find_symbol(void* library, const char* name) {
  return std::string_view(name).starts_with("nvml") ? nvml_function(name) : dlsym(library, name);
}

/// One fast network card for each GPU makes NCCL pick the same algorithms between hosts as it would on a cluster.
struct Cards {
  Cards() {
    for (std::size_t card = 0; card < list.size(); ++card) {
      names.at(card) = "lo" + std::to_string(card);
      ifaddrs& entry = list.at(card);
      entry.ifa_next = card + 1 < list.size() ? &list.at(card + 1) : nullptr;
      entry.ifa_name = names.at(card).data();
      entry.ifa_flags = IFF_UP | IFF_RUNNING | IFF_LOOPBACK;
      entry.ifa_addr = reinterpret_cast<sockaddr*>(&address);
      entry.ifa_netmask = reinterpret_cast<sockaddr*>(&mask);
    }
  }

  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  sockaddr_in mask{AF_INET, 0, {htonl(IN_CLASSA_NET)}, {}};
  std::array<std::string, kDevices> names;
  std::array<ifaddrs, kDevices> list{};
};

int list_cards(ifaddrs** first) {
  static auto* const cards = new Cards;
  return answer(first, cards->list.data());
}

int open_file(const char* path, int flags, mode_t mode) {
  const std::string_view name = path == nullptr ? "" : path;  // NCCL passes null for a card with no PCI path.
  if (!name.starts_with("/sys/class/net/lo") || !name.ends_with("/speed")) return open(path, flags, mode);
  constexpr std::string_view kMegabitsPerSecond = "400000\n";
  const int file = memfd_create("speed", MFD_CLOEXEC);
  return pwrite(file, kMegabitsPerSecond.data(), kMegabitsPerSecond.size(), 0) < 0 ? -1 : file;
}

/// NCCL busy-polls its sockets, which starves the other ranks if there are more ranks than cores. So a call that finds
/// no data waits briefly for some and tries again.
template <class Call>
auto without_spinning(int socket, Call call) {
  const auto result = call();
  if (result >= 0 || errno != EAGAIN) return result;
  pollfd readable{socket, POLLIN, 0};
  constexpr timespec kMoment{.tv_sec = 0, .tv_nsec = 500'000};
  ppoll(&readable, 1, &kMoment, nullptr);
  return call();
}

ssize_t receive_bytes(int socket, void* data, std::size_t size_bytes, int flags) {
  return without_spinning(socket, [&] { return recv(socket, data, size_bytes, flags); });
}

ssize_t receive_message(int socket, msghdr* message, int flags) {
  return without_spinning(socket, [&] { return recvmsg(socket, message, flags); });
}

int accept_connection(int socket, sockaddr* address, socklen_t* size_bytes) {
  return without_spinning(socket, [&] { return accept(socket, address, size_bytes); });
}

int yield_the_core() {
  nap();
  return 0;
}

}  // namespace

void* system_function(std::string_view name) {
  return look_up(name, {
                           {"dlopen", open_library},
                           {"dlsym", find_symbol},
                           {"getifaddrs", list_cards},
                           {"freeifaddrs", [] {}},
                           {"open", open_file},
                           {"recv", receive_bytes},
                           {"recvmsg", receive_message},
                           {"accept", accept_connection},
                           {"sched_yield", yield_the_core},
                       });
}

}  // namespace gradsync::sim::simulated_host
