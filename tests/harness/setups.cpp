#include "tests/harness/setups.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <string>

#include "comm/host/mpi/mpi_group.hpp"
#include "comm/init/init.hpp"
#if GRADSYNC_HAS_NCCL
#include "comm/nccl/start_from_mpi.hpp"
#endif

namespace gradsync::test {
namespace {

struct Devices {
  int own = 0;
  bool usable = false;
  bool usable_by_nccl = false;
};

Devices devices;
std::set<std::string> skipped_names;

std::chrono::milliseconds last_timeout;

std::map<std::string, ProcessGroup>& shared_groups() {
  static std::map<std::string, ProcessGroup> groups;
  return groups;
}

/// A folder in the working directory, which the ranks are assumed to share. Rank 0 removes it at exit.
const std::string& store_folder() {
  struct Folder {
    std::string path = std::filesystem::absolute(world::gather("gradsync-store-" + std::to_string(getpid()))[0]);
    bool own = world::rank() == 0;
    ~Folder() {
      if (std::error_code ignored; own) std::filesystem::remove_all(path, ignored);
    }
  };
  static const Folder folder;
  return folder.path;
}

/// Returns the options with which `init` goes through MPI, or else through a directory.
InitOptions init_options(const Setup& setup, std::chrono::milliseconds timeout, const Diagnostics& diagnostics) {
  InitOptions options{setup.on_device ? Device::cuda(devices.own) : Device::host(), timeout, diagnostics};
  if (!setup.from_store) return options;
  options.rank = world::rank();
  options.size = world::size();
  options.store = directory_store(store_folder());
  return options;
}

ProcessGroup make_host(const Setup& setup, std::chrono::milliseconds timeout, const Diagnostics& diagnostics) {
  detail::host::Tuning tuning;
  if (setup.small_rounds) tuning = {.staging_bytes = 2048, .round_bytes = 4096};
  // Ranks alternate between the hosts, so that a host's ranks are not consecutive and three ranks split unevenly.
  if (setup.hosts == Setup::Hosts::two) tuning.host_id = std::to_string(world::rank() % 2);
  if (setup.hosts == Setup::Hosts::one_each) tuning.host_id = std::to_string(world::rank());
  if (setup.on_device) return detail::host::make_group(MPI_COMM_WORLD, {devices.own, timeout, diagnostics}, tuning);
  return detail::init(init_options(setup, timeout, diagnostics), tuning);
}

ProcessGroup make_nccl(const Setup& setup, std::chrono::milliseconds timeout, const Diagnostics& diagnostics) {
#if GRADSYNC_HAS_NCCL
  if (setup.small_rounds)
    return detail::nccl::make_group(MPI_COMM_WORLD, {devices.own, timeout, diagnostics},
                                    {.scratch_bytes = 32768, .unpacked_bytes = 2048, .small_scratch_bytes = 8192});
#endif
  return init(init_options(setup, timeout, diagnostics));
}

}  // namespace

std::vector<Setup> device_setups() {
  return {{.name = "mpi_device", .on_device = true},
          {.name = "nccl", .on_device = true, .nccl = true, .small_rounds = false}};
}

std::vector<Setup> all_setups() {
  std::vector<Setup> setups = device_setups();
  setups.insert(setups.end(), {{.name = "nccl_small_rounds", .on_device = true, .nccl = true},
                               {.name = "mpi", .small_rounds = false},
                               {.name = "mpi_small_rounds"},
                               {.name = "mpi_two_hosts", .hosts = Setup::Hosts::two},
                               {.name = "mpi_host_each", .hosts = Setup::Hosts::one_each}});
  if (GRADSYNC_HAS_UCX != 0) {
    setups.insert(setups.end(),
                  {{.name = "ucx_two_hosts", .small_rounds = false, .hosts = Setup::Hosts::two, .from_store = true},
                   {.name = "ucx_host_each", .hosts = Setup::Hosts::one_each, .from_store = true}});
  }
  return setups;
}

void find_devices() {
  MPI_Comm host = MPI_COMM_NULL;
  int host_rank = 0;
  int host_ranks = 0;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_rank(host, &host_rank);
  MPI_Comm_size(host, &host_ranks);
  MPI_Comm_free(&host);

  // NCCL lets ranks share a GPU only if their NCCL_HOSTID values differ.
  const int count = device_count();
  const char* host_id = std::getenv("NCCL_HOSTID");
  const bool shared = count > 0 && count < host_ranks && host_id != nullptr;
  if (shared) setenv("NCCL_HOSTID", (host_id + ("-" + std::to_string(world::rank()))).c_str(), 1);
  devices = {host_rank % std::max(count, 1), world::all(count > 0),
             world::all(GRADSYNC_HAS_NCCL != 0 && (count >= host_ranks || shared))};
}

bool can_run(const Setup& setup) {
  const bool usable = !setup.on_device || (setup.nccl ? devices.usable_by_nccl : devices.usable);
  if (!usable) skipped_names.insert(setup.name);
  return usable;
}

std::vector<Setup> runnable(std::vector<Setup> setups) {
  std::erase_if(setups, [](const Setup& setup) { return !can_run(setup); });
  return setups;
}

const std::set<std::string>& skipped_setups() { return skipped_names; }

void release_shared_groups() { shared_groups().clear(); }

void OnEveryRank::SetUp() {
  machine_ = std::make_unique<Machine>(GetParam().on_device ? Device::cuda(devices.own) : Device::host());
  group();
}

const ProcessGroup& OnEveryRank::group() {
  auto& groups = shared_groups();
  const auto found = groups.find(GetParam().name);
  return (found != groups.end() ? found : groups.emplace(GetParam().name, new_group()).first)->second;
}

ProcessGroup OnEveryRank::new_group(std::chrono::milliseconds timeout, const Diagnostics& diagnostics) {
  world::barrier();
  return GetParam().nccl ? make_nccl(GetParam(), timeout, diagnostics) : make_host(GetParam(), timeout, diagnostics);
}

ProcessGroup OnEveryRank::short_timeout_group() {
  const auto start = std::chrono::steady_clock::now();
  new_group().barrier();
  const auto took = std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
  const std::string agreed = world::gather(std::to_string(took.count()))[0];
  last_timeout = std::chrono::milliseconds(500 + (6 * std::stoi(agreed)));
  return new_group(last_timeout);
}

std::chrono::milliseconds OnEveryRank::short_timeout() { return last_timeout; }

std::vector<Values> OnEveryRank::terms(std::uint64_t seed, std::size_t count, DType dtype) {
  std::vector<Values> all(static_cast<std::size_t>(world::size()));
  for (std::size_t rank = 0; rank < all.size(); ++rank) all[rank] = random_values((seed << 16) + rank, count, dtype);
  return all;
}

bool OnEveryRank::same_on_all_ranks(const Values& values) {
  const std::string own(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  return std::ranges::all_of(world::gather(own), [&](const std::string& theirs) { return theirs == own; });
}

}  // namespace gradsync::test
