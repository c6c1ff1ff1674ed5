#include "comm/init/init.hpp"

#include "comm/base/reject.hpp"
#include "comm/bootstrap/launch_environment.hpp"
#include "comm/bootstrap/mesh_rendezvous.hpp"
#include "comm/device/device_checks.hpp"
#include "comm/group/backend.hpp"
#include "comm/init/open_store.hpp"

#if GRADSYNC_HAS_MPI
#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/lifetime.hpp"
#include "comm/bootstrap/mpi/rendezvous.hpp"
#include "comm/host/mpi/mpi_group.hpp"
#endif
#if GRADSYNC_HAS_NCCL
#include "comm/nccl/nccl_backend.hpp"
#include "comm/nccl/start.hpp"
#endif
#if GRADSYNC_HAS_UCX
#include "comm/host/ucx/loader.hpp"
#include "comm/host/ucx/ucx_group.hpp"
#endif

namespace gradsync {
namespace detail {
namespace {

NcclOptions nccl_options_of(const InitOptions& options) {
  NcclOptions nccl = options.nccl;
  nccl.device = options.device.index();
  nccl.timeout = options.timeout;
  nccl.diagnostics = options.diagnostics;
  return nccl;
}

#if GRADSYNC_HAS_MPI

/// A program that has initialised MPI itself may be under a launcher whose variables are not known here.
bool starts_from_mpi(const InitOptions& options, const Launch& place) {
  if (options.rank || options.store.set) return false;
  int world_size = 0;
  if (!mpi::is_inherited() && mpi::is_running()) MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  const bool launched = place.launcher == kOwnMpi || (world_size > 1 && world_size >= place.size);
  const bool needed = GRADSYNC_HAS_UCX == 0 && place.size == 1 && options.device.is_host();
  return (launched && !read_variable("GRADSYNC_STORE")) || needed;
}

ProcessGroup init_from_mpi(const InitOptions& options, const host::Tuning& tuning) {
  // Check before MPI_Init if possible, because MPI_Init aborts the process under some launchers.
  if (!mpi::is_running() && mpi_world_will_be_one()) reject_running_alone("init");
  mpi::start(options.timeout);
  const mpi::Place place = mpi::place_in(MPI_COMM_WORLD, "init");
  const Context context = Context::make(place.rank, place.size, {}, options.timeout, options.diagnostics);
  const Wait wait = context.wait({"start-up"});
  const std::byte kind{options.device.is_host() ? std::uint8_t{1} : std::uint8_t{2}};
  if (context.or_fail([&] { return mpi::rendezvous(MPI_COMM_WORLD, wait, {kind}); })[0] != kind)
    wait.fail(kMixedDevices);
  if (!options.device.is_host()) return make_nccl_group(MPI_COMM_WORLD, nccl_options_of(options));
  return host::make_group(MPI_COMM_WORLD, {.timeout = options.timeout, .diagnostics = options.diagnostics}, tuning);
}

#endif

/// Returns the function that connects the ranks. Whatever is wrong with the variables is rejected here, before it.
auto plan_rendezvous(const InitOptions& options, const Launch& place) {
  const StoreLocation location =
      options.store.set ? StoreLocation{.address = {read_variable("MASTER_ADDR").value_or("")}} : find_store(place);
  return [&options, &place, location](const Context& context) {
    return context.or_fail([&] {
      const Store store = options.store.set ? options.store : open_store(location, place, context);
      return connect_ranks(store, location.address.host, context);
    });
  };
}

ProcessGroup init_on_device(const InitOptions& options, [[maybe_unused]] const Launch& place) {
  const NcclOptions nccl = nccl_options_of(options);
#if GRADSYNC_HAS_NCCL
  if (place.size > 1) {
    const auto connect = plan_rendezvous(options, place);
    const Context context = nccl::make_context("init", place.rank, place.size, nccl);
    return nccl::make_group(context, connect(context).channel, nccl);
  }
#endif
  return make_nccl_group(memory_store(), 0, 1, nccl);
}

ProcessGroup init_on_host([[maybe_unused]] const InitOptions& options, [[maybe_unused]] const Launch& place,
                          [[maybe_unused]] const host::Tuning& tuning) {
#if GRADSYNC_HAS_UCX
  const Context context = Context::make(place.rank, place.size, {}, options.timeout, options.diagnostics);
  if (place.size == 1) return host::make_ucx_group(context, {}, tuning);
  const auto connect = plan_rendezvous(options, place);
  // This rejects the call if UCX is not installed, before anything has been sent.
  ucx::api();
  return host::make_ucx_group(context, connect(context), tuning);
#else
  reject("init: this gradsync was built without UCX, so it reduces host memory only under its own MPI's launcher");
#endif
}

}  // namespace

Launch find_place(const InitOptions& options) {
  if (options.rank.has_value() != options.size.has_value()) reject("init: give both `rank` and `size`, or neither");
  if (options.rank && options.size) {
    if (*options.rank < 0 || *options.rank >= *options.size)
      reject("init: there is no rank {} in a group of {}", *options.rank, *options.size);
    const Launch given{"variables", *options.rank, *options.size};
    // A script that spawns its ranks may set only WORLD_SIZE.
    const bool incomplete = read_variable("WORLD_SIZE") && !read_variable("RANK");
    const Launch launched = options.store.set || incomplete ? given : launch();
    // If the launcher agrees, keep its name, by which torchrun's store and Slurm's address are found.
    return launched.size == given.size && launched.rank == given.rank && launched.launcher != kOwnMpi ? launched
                                                                                                      : given;
  }
  return launch();
}

ProcessGroup init_for_epoch(const InitOptions& options, [[maybe_unused]] const std::string& known_host,
                            [[maybe_unused]] const std::function<void(const Context&)>& on_context) {
  [[maybe_unused]] const int rank = options.rank.value_or(0);
  [[maybe_unused]] const int size = options.size.value_or(1);
  [[maybe_unused]] const auto connect = [&](const Context& context) {
    on_context(context);
    return size == 1 ? ConnectedRanks()
                     : context.or_fail([&] { return connect_ranks(options.store, known_host, context); });
  };
#if GRADSYNC_HAS_NCCL
  if (!options.device.is_host() && size > 1) {
    const NcclOptions nccl = nccl_options_of(options);
    const Context context = nccl::make_context("ElasticJob", rank, size, nccl);
    return nccl::make_group(context, connect(context).channel, nccl);
  }
#endif
#if GRADSYNC_HAS_UCX
  if (options.device.is_host()) {
    const Context context = Context::make(rank, size, {}, options.timeout, options.diagnostics);
    const host::Tuning tuning{.host_id = read_variable("GRADSYNC_HOST_ID").value_or(""), .is_disposable = true};
    return host::make_ucx_group(context, connect(context), tuning);
  }
#endif
  ProcessGroup alone = gradsync::init(options);  // NOLINT(misc-const-correctness): it is returned
  on_context(Access::backend(alone).context());
  return alone;
}

ProcessGroup init(const InitOptions& options, const host::Tuning& tuning) {
  if (static_cast<bool>(options.store.set) != static_cast<bool>(options.store.get))
    reject("init: the store needs both `set` and `get`");
  const Launch place = find_place(options);
#if GRADSYNC_HAS_MPI
  if (starts_from_mpi(options, place)) return init_from_mpi(options, tuning);
#endif
  if (size_is_a_guess(place))
    reject("init: this launcher tells the world size only to MPI, so a store needs `rank` and `size` too");
  if (const auto evidence = evidence_of_other_ranks(); evidence && place.size == 1 && !options.size) {
    reject(
        "init: {}, but the launcher's other variables are missing or describe a world of one, so each process would "
        "run alone. Set RANK and WORLD_SIZE, or pass rank 0 and size 1 to run alone on purpose",
        *evidence);
  }
  return options.device.is_host() ? init_on_host(options, place, tuning) : init_on_device(options, place);
}

}  // namespace detail

ProcessGroup init(const InitOptions& options) {
  return detail::init(options, {.host_id = detail::read_variable("GRADSYNC_HOST_ID").value_or("")});
}

Device local_device() {
  const int gpus = detail::count_gpus();
  if (gpus == 0) return Device::host();
  // Plain variables may give no local rank. Ranks usually fill one host after another.
  const Launch place = launch();
  return Device::cuda(place.local_rank.value_or(place.rank) % gpus);
}

}  // namespace gradsync
