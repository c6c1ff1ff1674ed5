#include "comm/host/ucx/library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <ucm/api/ucm.h>
#include <ucs/config/global_opts.h>
#include <ucs/debug/debug.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>

namespace gradsync::detail::ucx {
namespace {

bool user_has_set(const std::string& option) { return std::getenv(("UCX_" + option).c_str()) != nullptr; }

void* library_of(void* function) {
  Dl_info found{};
  return dladdr(function, &found) != 0 ? found.dli_fbase : nullptr;
}

// Merely by being loaded, UCX takes over SIGHUP and the signals of a crash. So they are given back as gradsync is
// loaded, unless the user has asked for UCX's handlers or the program has installed its own since.
[[maybe_unused]] const bool signals_given_back = []() noexcept {
  if (user_has_set("HANDLE_ERRORS") || user_has_set("ERROR_SIGNALS") || user_has_set("DEBUG_SIGNO")) return false;
  for (const int number : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE}) {
    struct sigaction current{};
    sigaction(number, nullptr, &current);
    void* owner = library_of(reinterpret_cast<void*>(current.sa_handler));
    if (owner != nullptr && owner == library_of(reinterpret_cast<void*>(ucs_debug_disable_signal)))
      ucs_debug_disable_signal(number);
  }
  return true;
}();

void set_process_options() {
  // UCX would patch mmap and malloc, and log to standard output each time that a peer goes away.
  if (!user_has_set("MEM_EVENTS")) ucm_global_opts.enable_events = 0;
  if (!user_has_set("LOG_LEVEL")) ucs_global_opts_set_value("LOG_LEVEL", "fatal");
}

/// Returns a list such as ",mlx5_0:1,mlx5_1:1".
std::string infiniband_ports() {
  std::string names;
  std::error_code none;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", none))
      names += fmt::format(",{}:{}", device.path().filename().string(), port.path().filename().string());
  }
  return names;
}

}  // namespace

void check(ucs_status_t status, const char* call) {
  if (status == UCS_OK) return;
  throw std::runtime_error(fmt::format("{}: {} (UCX_LOG_LEVEL=warn says more)", call, ucs_status_string(status)));
}

OwnedContext make_context(const tcp::Interface& interface, int ranks) {
  [[maybe_unused]] static const bool once = (set_process_options(), true);
  ucp_config_t* config = nullptr;
  check(ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, ucp_config_release);
  const auto prefer = [&](const std::string& prefix, const char* option, const std::string& value) {
    if (!user_has_set(prefix + option)) check(ucp_config_modify(config, option, value.c_str()), "ucp_config_modify");
  };
  prefer("", "NET_DEVICES", interface.name + (tcp::is_loopback(interface.address) ? "" : infiniband_ports()));
  // UCX's shared memory cannot report a dead peer, and its GPU transports would create a CUDA context.
  prefer("", "TLS", "^sm,cuda,rocm");
  // A blocking connect to a host that has vanished would outlast any deadline.
  prefer("TCP_", "CONN_NB", "y");

  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  params.estimated_num_eps = static_cast<std::size_t>(std::min(ranks, 256));
  ucp_context_h context = nullptr;
  check(ucp_init(&params, config, &context), "ucp_init");
  return {context, ucp_cleanup};
}

}  // namespace gradsync::detail::ucx
