#include "comm/host/ucx/library.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>

namespace gradsync::detail::ucx {
namespace {

bool user_has_set(const std::string& option) { return std::getenv(("UCX_" + option).c_str()) != nullptr; }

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
  throw std::runtime_error(fmt::format("{}: {} (UCX_LOG_LEVEL=warn says more)", call, api().ucs_status_string(status)));
}

OwnedContext make_context(const tcp::Interface& interface, int ranks) {
  ucp_config_t* config = nullptr;
  check(api().ucp_config_read(nullptr, nullptr, &config), "ucp_config_read");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owner(config, api().ucp_config_release);
  const auto prefer = [&](const std::string& prefix, const char* option, const std::string& value) {
    if (!user_has_set(prefix + option))
      check(api().ucp_config_modify(config, option, value.c_str()), "ucp_config_modify");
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
  check(api().ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context), "ucp_init");
  return {context, api().ucp_cleanup};
}

}  // namespace gradsync::detail::ucx
