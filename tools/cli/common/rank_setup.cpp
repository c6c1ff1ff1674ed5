#include "tools/cli/common/rank_setup.hpp"

#include <algorithm>
#include <cstdlib>

#include <gradsync/init.hpp>

#include "tools/cli/common/call_timeout.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/memory.hpp"
#include "tools/cli/common/placement.hpp"

namespace gradsync::cli {
namespace {

void require_in_build(Backend backend) {
  const auto require = [&](Backend needed, int present, const char* flag) {
    if (backend != needed || present != 0) return;
    throw BadInput(fmt::format("--backend {}: this gradsync was built without {}", flag, title_of_backend(flag)));
  };
  require(Backend::mpi, GRADSYNC_HAS_MPI, "mpi");
  require(Backend::nccl, GRADSYNC_HAS_NCCL, "nccl");
  require(Backend::ucx, GRADSYNC_HAS_UCX, "ucx");
}

/// NCCL lets ranks share a GPU only if it sees them as different hosts. The user asks for that by setting NCCL_HOSTID.
bool may_share_gpus() { return std::getenv("NCCL_HOSTID") != nullptr && gpu_count() > 0; }

[[noreturn]] void reject_too_few_gpus(int host_ranks) {
  throw BadInput(
      fmt::format("NCCL needs a GPU for each of this host's {} ranks, but {} can be used", host_ranks, gpu_count()));
}

InitOptions init_options(const JobOptions& options, Device device) {
  return {.device = device,
          .timeout = options.timeout,
          .diagnostics = {.flight_record_folder = options.flight_records},
          .nccl = options.nccl};
}

ProcessGroup join_on_host(const JobOptions& options, const Launch& launched) {
  if (options.backend == Backend::mpi && launched.launcher != "mpi") {
    throw BadInput(
        fmt::format("--backend mpi needs the launcher of the MPI that gradsync was built with, but these "
                    "ranks are from {}; use that mpirun, or --backend ucx",
                    launched.launcher));
  }
  InitOptions chosen = init_options(options, Device());
  if (options.backend == Backend::ucx && launched.launcher == "mpi") {
    // Ranks that bring their own numbers meet through a store, and not through MPI.
    chosen.rank = launched.rank;
    chosen.size = launched.size;
  }
  const ProcessGroup group = init(chosen);
  if (options.backend == Backend::mpi && group.backend() != "mpi") {
    throw BadInput("--backend mpi: GRADSYNC_STORE is set, so the ranks do not use MPI; unset it");
  }
  return group;
}

ProcessGroup join_on_gpu(const JobOptions& options, const Launch& launched, const Placement& placement) {
  if (gpu_count() == 0 || (placement.shares_gpu && !may_share_gpus())) reject_too_few_gpus(placement.host_ranks);
  if (const char* host = std::getenv("NCCL_HOSTID"); host != nullptr && placement.shares_gpu) {
    setenv("NCCL_HOSTID", fmt::format("{}-{}", host, launched.rank).c_str(), 1);
  }
  return init(init_options(options, local_device()));
}

/// The ranks must all choose the same backend, whatever GPUs each of them sees. So they first form a group for host
/// memory and compare their GPUs in it. Without MPI, that is skipped if NCCL is the only choice.
ProcessGroup join_group(const JobOptions& options, const Launch& launched, const RankProgram& program) {
  const bool gpu_wanted = options.backend == Backend::nccl;
  const bool gpu_allowed = GRADSYNC_HAS_NCCL != 0 && (gpu_wanted || options.backend == Backend::automatic);
  Placement placement{.host_ranks = launched.local_size.value_or(1)};
  // Checking now gives all ranks the same error. Only some launchers say how many ranks a host has, so it is repeated.
  program.check_resources(gpu_allowed && gpu_count() > 0 ? 0 : placement.host_ranks);
  if (!gpu_allowed || launched.launcher == "mpi" || (!gpu_wanted && GRADSYNC_HAS_UCX != 0)) {
    const ProcessGroup group = join_on_host(options, launched);
    placement = find_placement(group, gpu_allowed ? local_device() : Device());
    if (!gpu_wanted && !placement.all_have_own_gpu) {
      abort_group_on_error(group, [&] { program.check_resources(placement.host_ranks); });
      return group;
    }
  } else {
    placement.shares_gpu = may_share_gpus() && gpu_count() < placement.host_ranks;
  }
  return join_on_gpu(options, launched, placement);
}

}  // namespace

bool is_rank(std::optional<int> ranks) {
  const Launch launched = launch();
  const bool only_by_variables = launched.launcher == "slurm" || launched.launcher == "variables";
  // A platform or a one-task srun has started this as it would start any command.
  if (only_by_variables && launched.size == 1) return ranks == 1;
  return launched.launcher != "none";
}

Backend choose_backend(Backend wanted, int ranks) {
  require_in_build(wanted);
  if (wanted == Backend::mpi || wanted == Backend::ucx) return wanted;
  if (gpu_count() >= ranks) return Backend::nccl;
  if (wanted == Backend::automatic && GRADSYNC_HAS_MPI != 0) return Backend::mpi;
  if (wanted == Backend::automatic && GRADSYNC_HAS_UCX != 0) return Backend::ucx;
  if (!may_share_gpus()) reject_too_few_gpus(ranks);
  return Backend::nccl;
}

int run_as_rank(const JobOptions& options, const RankProgram& program) {
  require_in_build(options.backend);
  const Launch launched = launch();
  if (const int asked = options.ranks.value_or(launched.size); asked != launched.size) {
    throw BadInput(fmt::format("this asks for {} ranks, but the launcher started {}", asked, launched.size));
  }
  const ProcessGroup group = join_group(options, launched, program);
  if (!program.run(group)) {
    // A launcher may end all ranks when the first one fails, so they wait until rank 0 has written its report.
    group.barrier();
    return kFailed;
  }
  if (launched.launcher == "mpi") {
    // MPI is finalised while the process exits, so this watch is never destroyed.
    [[maybe_unused]] static const auto* const watch = new auto(exit_on_timeout("MPI_Finalize", options.timeout));
  }
  return kSuccess;
}

}  // namespace gradsync::cli
