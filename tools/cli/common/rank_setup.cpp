#include "tools/cli/common/rank_setup.hpp"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include <gradsync/nccl.hpp>
#if GRADSYNC_HAS_MPI
#include <gradsync/mpi.hpp>
#endif

#include "comm/bootstrap/launch_environment.hpp"
#include "tools/cli/common/call_timeout.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {
namespace {

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

Diagnostics diagnostics(const JobOptions& options) { return {.flight_record_folder = options.flight_records}; }

/// NCCL lets ranks share a GPU only if it sees them as different hosts. If the user has set NCCL_HOSTID and there are
/// too few GPUs, each rank therefore gets an id of its own.
NcclOptions nccl_options(const JobOptions& options, int host_rank, int host_ranks) {
  if (const char* host = std::getenv("NCCL_HOSTID"); host != nullptr && gpu_count() < host_ranks) {
    setenv("NCCL_HOSTID", fmt::format("{}-{}", host, host_rank).c_str(), 1);
  }
  NcclOptions nccl = options.nccl;
  nccl.device = host_rank % std::max(gpu_count(), 1);
  nccl.timeout = options.timeout;
  nccl.diagnostics = diagnostics(options);
  return nccl;
}

int run_from_store(const JobOptions& options, const RankProgram& program, const char* description) {
  int rank = -1;
  int world_size = 0;
  std::string directory;
  std::istringstream fields(description);
  std::getline(fields >> rank >> world_size >> std::ws, directory);
  const NcclOptions nccl = nccl_options(options, rank, world_size);
  return program.run(make_nccl_group(directory_store(directory), rank, world_size, nccl)) ? kSuccess : kFailed;
}

#if GRADSYNC_HAS_MPI
struct Placement {
  int host_rank = 0;
  /// The number of ranks on this host, and how many of them see the same first GPU as this rank.
  int host_ranks = 0;
  int ranks_sharing_gpus = 0;
  int on_nccl = 0;
};

Placement start_mpi(const JobOptions& options) {
  if (detail::mpi_world_will_be_one()) detail::reject_running_alone({});
  const auto watch = exit_on_timeout("MPI's start-up", options.timeout);
  int provided = 0;
  int world_size = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  if (world_size == 1) detail::reject_running_alone({});
  if (options.ranks.value_or(world_size) != world_size) {
    throw BadInput(
        fmt::format("this asks for {} ranks, but the launcher started {}", options.ranks.value_or(0), world_size));
  }
  Placement placement;
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &placement.host_rank);
  MPI_Comm_size(host, &placement.host_ranks);
  // A launcher may show each rank its own GPU only.
  const std::uint64_t own = options.backend == Backend::mpi ? 0 : first_gpu_identity();
  std::vector<std::uint64_t> all(static_cast<std::size_t>(placement.host_ranks));
  MPI_Allgather(&own, 1, MPI_UINT64_T, all.data(), 1, MPI_UINT64_T, host);
  MPI_Comm_free(&host);
  placement.ranks_sharing_gpus = static_cast<int>(std::ranges::count(all, own));

  placement.on_nccl = choose_backend(options.backend, placement.ranks_sharing_gpus) == Backend::nccl ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &placement.on_nccl, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  return placement;
}

ProcessGroup make_group_from_mpi(const JobOptions& options, const RankProgram& program) {
  const Placement placement = start_mpi(options);
  program.check_resources(placement.on_nccl != 0 ? 0 : placement.host_ranks);
  if (placement.on_nccl != 0) {
    return make_nccl_group(MPI_COMM_WORLD, nccl_options(options, placement.host_rank, placement.ranks_sharing_gpus));
  }
  return make_mpi_group(MPI_COMM_WORLD, {.timeout = options.timeout, .diagnostics = diagnostics(options)});
}

// An exception skips MPI_Finalize, which would wait for the other ranks. The launcher ends them instead.
int run_from_mpi(const JobOptions& options, const RankProgram& program) {
  const bool right = program.run(make_group_from_mpi(options, program));
  const auto watch = exit_on_timeout("MPI_Finalize", options.timeout);
  MPI_Finalize();
  return right ? kSuccess : kFailed;
}
#endif

}  // namespace

bool is_rank() {
  return is_set(kRankVariable) || is_set("OMPI_COMM_WORLD_RANK") || is_set("PMIX_RANK") || is_set("PMI_RANK");
}

Backend choose_backend(Backend wanted, int host_ranks) {
  if (wanted == Backend::mpi) {
    if (GRADSYNC_HAS_MPI == 0) throw BadInput("--backend mpi: this gradsync was built without MPI");
    return Backend::mpi;
  }
  const int gpus = gpu_count();
  if (gpus >= host_ranks) return Backend::nccl;
  if (wanted == Backend::automatic && GRADSYNC_HAS_MPI != 0) return Backend::mpi;
  if (GRADSYNC_HAS_NCCL == 0) throw BadInput("--backend nccl: this gradsync was built without NCCL");
  if (gpus > 0 && is_set("NCCL_HOSTID")) return Backend::nccl;
  throw BadInput(fmt::format("NCCL needs a GPU for each of this host's {} ranks, but {} can be used{}", host_ranks,
                             gpus, GRADSYNC_HAS_MPI != 0 ? "" : ", and this gradsync was built without MPI"));
}

int run_as_rank(const JobOptions& options, const RankProgram& program) {
  if (const char* description = std::getenv(kRankVariable)) return run_from_store(options, program, description);
#if GRADSYNC_HAS_MPI
  return run_from_mpi(options, program);
#else
  throw BadInput("this gradsync was built without MPI, so it cannot run under an MPI launcher; use --ranks");
#endif
}

}  // namespace gradsync::cli
