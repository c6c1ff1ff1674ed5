#include "tests/sim/hosts.hpp"

#include <cstdlib>
#include <string>

#include "tests/sim/state.hpp"

namespace gradsync::sim {
namespace {

std::optional<int> leading_number(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  return static_cast<int>(std::strtol(text, nullptr, 10));
}

}  // namespace

std::optional<int> launched_rank() {
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "RANK", "SLURM_PROCID"}) {
    if (const std::optional<int> rank = leading_number(variable)) return rank;
  }
  return std::nullopt;
}

void set_host_id() {
  const std::optional<int> ranks_per_host = leading_number("GRADSYNC_SIM_RANKS_PER_HOST");
  const std::optional<int> rank = launched_rank();
  if (!ranks_per_host || !rank) return;
  if (*ranks_per_host < 1) misuse("GRADSYNC_SIM_RANKS_PER_HOST must be a positive number");
  setenv("NCCL_HOSTID", ("simulated-host-" + std::to_string(*rank / *ranks_per_host)).c_str(), 1);
}

}  // namespace gradsync::sim
