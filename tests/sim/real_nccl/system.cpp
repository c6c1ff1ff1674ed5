// What NVIDIA's library may see of the machine. It can load no plugin and no library but the pretend NVML, and every
// network card that it finds has the loopback address.
#include <dlfcn.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <string>

#include "tests/sim/real_nccl/pretend_host.hpp"
#include "tests/sim/sim.hpp"

namespace gradsync::sim::pretend {
namespace {

void* open_library(const char* path, int flags) {
  const bool is_nvml = path != nullptr && std::string_view(path).starts_with("libnvidia-ml.so");
  // A real failure leaves something for dlerror to say.
  return dlopen(path == nullptr || is_nvml ? nullptr : "/not on the pretend host", flags);
}

void* find_symbol(void* library, const char* name) {
  return std::string_view(name).starts_with("nvml") ? nvml_function(name) : dlsym(library, name);
}

/// With a fast card for each GPU, NCCL picks between hosts the algorithms that it picks on a cluster.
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

}  // namespace

void* system_function(std::string_view name) {
  return look_up(name, {
                           {"dlopen", open_library},
                           {"dlsym", find_symbol},
                           {"getifaddrs", list_cards},
                           {"freeifaddrs", [] {}},
                           {"open", open_file},
                       });
}

}  // namespace gradsync::sim::pretend
