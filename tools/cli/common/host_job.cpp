#include "tools/cli/common/host_job.hpp"

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <random>
#include <string_view>
#include <system_error>
#include <utility>

namespace gradsync::cli {
namespace {

/// Returns 128 random bits in hexadecimal.
std::string random_name() {
  std::random_device source("/dev/urandom");
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

/// The launchers of several hosts have no safe way to agree on a secret, so they use the user's or none.
std::optional<std::string> token_for(const JobLayout& layout) {
  if (layout.hosts == 1) return random_name();
  const char* given = std::getenv("GRADSYNC_TOKEN");
  return given == nullptr ? std::nullopt : std::optional<std::string>(given);
}

int find_free_port() {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool found = probe >= 0 && bind(probe, generic, size) == 0 && getsockname(probe, generic, &size) == 0;
  const int error = errno;
  if (probe >= 0) close(probe);
  if (!found) throw std::system_error(error, std::generic_category(), "cannot find a free port on 127.0.0.1");
  return ntohs(address.sin_port);
}

/// Returns the variables with which an outer launcher numbered this process. They would mislead its children.
std::vector<std::string> outer_launchers_variables() {
  static constexpr std::array kPrefixes{
      "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "MPI_LOCALRANKID=", "MPI_LOCALNRANKS=",     "PMI_",
      "PMIX_RANK=",       "PMIX_NAMESPACE=", "PMIX_SERVER_URI",  "SLURM_PROCID=",        "SLURM_LOCALID=",
      "TORCHELASTIC_",    "ROLE_RANK=",      "ROLE_WORLD_SIZE=", "SLURM_STEP_NUM_TASKS="};
  std::vector<std::string> names;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::any_of(kPrefixes, [&](const char* prefix) { return text.starts_with(prefix); })) {
      names.emplace_back(text.substr(0, text.find('=')));
    }
  }
  return names;
}

}  // namespace

HostJob::HostJob(JobLayout layout)
    : layout_(std::move(layout)),
      token_(token_for(layout_)),
      store_port_(layout_.master_port ? *layout_.master_port + 1 : 0) {
  if (layout_.host_index == 0) store_port_ = server_.emplace(store()).port();
  master_port_ = layout_.master_port ? *layout_.master_port : find_free_port();
}

StoreServerOptions HostJob::store() const {
  return {.host = layout_.master_address,
          .port = store_port_,
          .size = layout_.hosts * layout_.ranks_per_host,
          .token = token_.value_or("")};
}

std::vector<Process> HostJob::ranks(Process program) const {
  const std::string& address = layout_.master_address;
  const bool is_ipv6 = address.find(':') != std::string::npos;
  const std::string store = fmt::format("{}:{}", is_ipv6 ? "[" + address + "]" : address, store_port_);
  auto& variables = program.variables;
  for (const std::string& name : outer_launchers_variables()) variables[name] = std::nullopt;
  variables["WORLD_SIZE"] = std::to_string(layout_.hosts * layout_.ranks_per_host);
  variables["LOCAL_WORLD_SIZE"] = std::to_string(layout_.ranks_per_host);
  variables["GROUP_RANK"] = std::to_string(layout_.host_index);
  variables["GROUP_WORLD_SIZE"] = std::to_string(layout_.hosts);
  variables["MASTER_ADDR"] = address;
  variables["MASTER_PORT"] = std::to_string(master_port_);
  // The id must be the same on all hosts.
  variables["GRADSYNC_RUN_ID"] = layout_.hosts == 1 ? random_name() : store;
  variables["GRADSYNC_STORE"] = "tcp://" + store;
  variables["GRADSYNC_TOKEN"] = token_;

  std::vector<Process> all;
  for (int local_rank = 0; local_rank < layout_.ranks_per_host; ++local_rank) {
    variables["RANK"] = std::to_string(layout_.rank_of(local_rank));
    variables["LOCAL_RANK"] = std::to_string(local_rank);
    program.reads_input = layout_.rank_of(local_rank) == 0;
    all.push_back(program);
  }
  return all;
}

}  // namespace gradsync::cli
