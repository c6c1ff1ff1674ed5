// Launchers nest, and a process inherits the variables of all that are above it: srun starts torchrun, and a platform
// sets RANK and WORLD_SIZE for a container in which mpirun runs. So each launcher's variables are read by themselves,
// and `launch` decides which of them started this process.
#include "comm/bootstrap/launcher.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <limits>

#include "comm/base/hash.hpp"
#include "comm/base/reject.hpp"
#include "comm/bootstrap/launch_environment.hpp"

namespace gradsync {
namespace detail {
namespace {

constexpr int kDefaultPort = 29500;

bool has_variable(const char* name) { return read_variable(name).has_value(); }

int parse_number(std::string_view name, const std::string& text, int least, int most) {
  int number = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, number);
  if (error != std::errc() || end != last || number < least || number > most) {
    reject("{} is \"{}\", but must be a whole number from {}{}", name, text, least,
           most == std::numeric_limits<int>::max() ? " up" : fmt::format(" to {}", most));
  }
  return number;
}

/// Returns the value of the first of these variables that is set.
std::optional<int> number_from(std::initializer_list<const char*> names, int least = 0) {
  for (const char* name : names) {
    if (const auto text = read_variable(name)) return parse_number(name, *text, least, std::numeric_limits<int>::max());
  }
  return std::nullopt;
}

std::optional<int> size_from_mpi() {
  return number_from({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}, 1);
}

std::optional<Launch> from_slurm() {
  const auto rank = number_from({"SLURM_PROCID"});
  // A batch script has a rank but no step.
  const auto size = number_from({"SLURM_STEP_NUM_TASKS"}, 1);
  if (!rank || !size || in_slurm_shell()) return std::nullopt;
  const bool one_host = number_from({"SLURM_STEP_NUM_NODES"}) == 1;
  return Launch{"slurm", *rank, *size, number_from({"SLURM_LOCALID"}), one_host ? size : std::nullopt};
}

/// Whether an MPI's own launcher is above this process, and not just Slurm with its PMI variables.
bool under_mpirun() {
  return has_variable("OMPI_COMM_WORLD_SIZE") || has_variable("MPI_LOCALNRANKS") ||
         !has_variable("SLURM_STEP_NUM_TASKS");
}

/// Whether the launcher speaks the protocol with which the MPI of this build starts: PMIx for Open MPI, else PMI.
bool can_start_own_mpi() {
  if (GRADSYNC_HAS_MPI == 0) return false;
  const bool open_mpi = has_variable("OMPI_COMM_WORLD_RANK");
  if (GRADSYNC_MPI_IS_OPEN_MPI != 0) return open_mpi || has_variable("PMIX_RANK");
  return !open_mpi && (has_variable("PMI_RANK") || has_variable("PMI_ID"));
}

std::optional<Launch> from_mpi() {
  const auto rank = number_from({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "PMI_ID"});
  if (!rank || (!under_mpirun() && in_slurm_shell())) return std::nullopt;
  const bool own = can_start_own_mpi();
  const auto size = size_from_mpi();
  if (!own && (!size || !under_mpirun())) return std::nullopt;
  return Launch{
      own ? kOwnMpi : "another mpi", *rank, size.value_or(*rank + 1),
      number_from({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK", "PMI_LOCAL_RANK",
                   "SLURM_LOCALID"}),
      number_from({"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE", "PMI_LOCAL_SIZE"})};
}

/// Returns the name of the launcher that has set RANK and WORLD_SIZE.
const char* author_of_variables() {
  if (has_variable("TORCHELASTIC_RUN_ID")) return "torchrun";
  return has_variable("GRADSYNC_RUN_ID") ? "gradsync run" : "variables";
}

Launch from_variables() {
  const auto size = number_from({"WORLD_SIZE"}, 1);
  if (!size) return {.local_rank = number_from({"LOCAL_RANK"})};
  const auto rank = number_from({"RANK"});
  if (!rank && *size > 1) reject("WORLD_SIZE is {}, but RANK is not set", *size);
  if (rank >= size) reject("RANK is {}, but WORLD_SIZE is {}; ranks are counted from 0", rank.value_or(0), *size);
  return {author_of_variables(), rank.value_or(0), *size, number_from({"LOCAL_RANK"}),
          number_from({"LOCAL_WORLD_SIZE"})};
}

/// Whether RANK and WORLD_SIZE describe this process better than `outer`, another launcher's variables, does.
bool variables_win_over(const Launch& outer) {
  const long size = number_in_environment("WORLD_SIZE");
  const bool from_launcher = std::string_view(author_of_variables()) != "variables";
  if (size <= 1) return false;
  if (outer.launcher == kOwnMpi) return from_launcher && (size > outer.size || !under_mpirun());
  return from_launcher || (size > outer.size && has_variable("RANK"));
}

std::string without_brackets(const std::string& host) {
  return host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
}

std::string master_host() {
  const std::string host = read_variable("MASTER_ADDR").value_or("");
  if (std::ranges::count(host, ':') == 1)
    reject("MASTER_ADDR is \"{}\", but must be a host alone; the port belongs in MASTER_PORT", host);
  return without_brackets(host);
}

tcp::Address parse_address(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string::npos || colon == 0) reject("GRADSYNC_STORE is \"tcp://{}\", but needs HOST:PORT", text);
  return {without_brackets(text.substr(0, colon)),
          parse_number("the port in GRADSYNC_STORE", text.substr(colon + 1), 1, 65535)};
}

}  // namespace

std::optional<std::string> read_variable(const char* name) {
  constexpr const char* kSpace = " \t\r\n";
  const char* value = std::getenv(name);
  std::string text = value == nullptr ? "" : value;
  text.erase(text.find_last_not_of(kSpace) + 1).erase(0, text.find_first_not_of(kSpace));
  return text.empty() ? std::nullopt : std::optional(text);
}

bool size_is_a_guess(const Launch& launch) { return launch.launcher == kOwnMpi && !size_from_mpi(); }

std::string first_slurm_host(const std::string& list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

StoreLocation find_store(const Launch& launch) {
  StoreLocation found{.job = {.size = launch.size, .token = read_variable("GRADSYNC_TOKEN").value_or("")}};
  if (found.job.token.size() > tcp::kMostTokenBytes)
    reject("GRADSYNC_TOKEN is longer than {} bytes", tcp::kMostTokenBytes);
  // torchrun inherits the store of a `gradsync run` that started it, which is for another world size.
  const bool agent = launch.launcher == "torchrun" && read_variable("TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (const auto named = read_variable("GRADSYNC_STORE"); named && !(agent && has_variable("GRADSYNC_RUN_ID"))) {
    constexpr std::string_view kTcp = "tcp://";
    if (!named->starts_with(kTcp) && named->find("://") != std::string::npos)
      reject("GRADSYNC_STORE is \"{}\", but must be tcp://HOST:PORT or a directory", *named);
    if (!named->starts_with(kTcp)) return {.directory = *named};
    found.address = parse_address(named->substr(kTcp.size()));
    found.server = tcp::ServedBy::launcher;
    return found;
  }

  if (!agent && read_variable("TORCHELASTIC_USE_AGENT_STORE") == "True" && launch.launcher != "variables") {
    reject("init: torchrun has started a job of its own inside each of {} tasks; give it --nnodes, or leave it out",
           launch.size);
  }
  found.address = {master_host(), kDefaultPort};
  if (agent) found.server = tcp::ServedBy::torchrun;
  if (launch.launcher == "slurm") {
    found.job.name = read_variable("SLURM_JOB_ID").value_or("") + "." + read_variable("SLURM_STEP_ID").value_or("");
    // These ports lie below those that Linux gives to outgoing connections.
    found.address.port = 20'000 + static_cast<int>(hash_text(found.job.name) % 9'000);
    const std::string first = launch.local_size == launch.size
                                  ? "127.0.0.1"
                                  : first_slurm_host(read_variable("SLURM_STEP_NODELIST").value_or(""));
    if (found.address.host.empty()) found.address.host = first;
  }
  if (const auto port = read_variable("MASTER_PORT")) found.address.port = parse_number("MASTER_PORT", *port, 1, 65535);
  if (found.address.host.empty()) {
    reject(
        "init: this is rank {} of {}{}, but nothing says where the ranks meet. Set MASTER_ADDR to the host of rank 0, "
        "or GRADSYNC_STORE to a directory that all ranks share",
        launch.rank, launch.size,
        launch.launcher == "another mpi" ? ", started by an MPI that gradsync was not built with" : "");
  }
  return found;
}

}  // namespace detail

Launch launch() {
  using namespace detail;
  std::optional<Launch> outer = from_mpi();
  if (!outer) outer = from_slurm();
  if (!outer || variables_win_over(*outer)) return from_variables();
  if (outer->rank >= outer->size) reject("the launcher's variables make this rank {} of {}", outer->rank, outer->size);
  return *outer;
}

}  // namespace gradsync
