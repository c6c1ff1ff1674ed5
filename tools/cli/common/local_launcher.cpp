#include "tools/cli/common/local_launcher.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <utility>

#include "comm/bootstrap/launch_environment.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/host_job.hpp"
#include "tools/cli/common/progress.hpp"
#include "tools/cli/common/supervisor.hpp"

namespace gradsync::cli {
namespace {

/// Searches PATH for one of `names`, and prefers the earlier ones within a folder. Returns the last name if none is
/// found. Where several MPIs are installed in one folder, the plain name may be another MPI's.
std::string find_launcher(const std::vector<std::string>& names) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    for (const std::string& name : names) {
      if (access((std::filesystem::path(folder) / name).c_str(), X_OK) == 0) return name;
    }
  }
  return names.back();
}

std::vector<std::string> mpi_launcher() {
  if (GRADSYNC_MPI_IS_OPEN_MPI == 0) {
    return {find_launcher({"mpiexec.mpich", "mpiexec.hydra", "mpiexec"}), "-launcher", "fork", "-hosts", "127.0.0.1"};
  }
  // Open MPI defaults for a job on one machine: allow root, use neither ssh nor the network, and keep mpirun quiet.
  for (const auto& [name, value] : {std::pair{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                    {"OMPI_MCA_plm", "isolated"},
                                    {"OMPI_MCA_pml", "ob1"},
                                    {"OMPI_MCA_btl", "self,vader"},
                                    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
                                    {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                    {"OMPI_MCA_mpi_yield_when_idle", "1"},
                                    {"OMPI_MCA_orte_execute_quiet", "1"}}) {
    setenv(name, value, 0);
  }
  return {find_launcher({"mpirun.openmpi", "mpirun"}), "--oversubscribe", "--bind-to", "none", "--stdin", "none"};
}

Process under_mpi_launcher(int ranks, Process program) {
  std::vector<std::string> words = mpi_launcher();
  words.insert(words.end(), {"-n", std::to_string(ranks)});
  program.command.insert(program.command.begin(), words.begin(), words.end());
  // With a store, `init` would not use MPI.
  program.variables["GRADSYNC_STORE"] = std::nullopt;
  return program;
}

/// A rank that exits has printed its own error. mpirun passes a rank's signal on as 128 plus its number.
int status_of_own_ranks(const ProcessFailure& failure) {
  if (const int number = failure.status > 128 ? failure.status - 128 : failure.signal; number != 0) {
    print_diagnostic(fmt::format("a rank was ended by signal {}", number));
  }
  return failure.status == kBadInput ? kBadInput : kFailed;
}

int supervise_own_ranks(const std::vector<Process>& processes) {
  const int status = Supervisor::run(processes, {.on_failure = status_of_own_ranks});
  const bool could_not_run = status == 126 || status == 127;
  return could_not_run ? kFailed : status;
}

}  // namespace

int launch_ranks(int ranks, Backend backend, const std::vector<std::string>& arguments, int output) {
  if (const auto evidence = detail::evidence_of_other_ranks()) {
    throw BadInput(*evidence +
                   ", but the launcher's other variables are missing or describe a world of one, so each of its "
                   "processes would run alone. Set RANK and WORLD_SIZE");
  }
  Process program{.command = {std::filesystem::read_symlink("/proc/self/exe")}, .output = output};
  program.command.insert(program.command.end(), arguments.begin(), arguments.end());
  if (isatty(STDERR_FILENO) != 0) program.variables[kTerminalVariable] = "1";
  if (backend == Backend::mpi) return supervise_own_ranks({under_mpi_launcher(ranks, program)});
  const HostJob job({.ranks_per_host = ranks});
  return supervise_own_ranks(job.ranks(program));
}

}  // namespace gradsync::cli
