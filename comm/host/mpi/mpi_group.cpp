#include "comm/host/mpi/mpi_group.hpp"

#include <cstdlib>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/side_channel.hpp"
#include "comm/health/monitor.hpp"
#include "comm/host/host_backend.hpp"
#include "comm/host/mpi/mpi_transport.hpp"

#if GRADSYNC_HAS_CUDA
#include "comm/device/cuda/runtime.hpp"
#endif

namespace gradsync {
namespace detail::host {
namespace {

Device device_for(const MpiOptions& options) {
  if (!options.device) return Device::host();
#if GRADSYNC_HAS_CUDA
  cuda::require_device("make_mpi_group", *options.device);
  return Device::cuda(*options.device);
#else
  reject("make_mpi_group: a device was given, but this gradsync was built without CUDA");
#endif
}

}  // namespace

ProcessGroup make_group(MPI_Comm communicator, const MpiOptions& options, const Tuning& tuning) {
  const mpi::Place place = mpi::place_in(communicator, "make_mpi_group");
  mpi::require_thread_multiple("make_mpi_group");
  Context context = Context::make(place.rank, place.size, device_for(options), options.timeout, options.diagnostics);
  context.monitor = context.or_fail([&] {
    mpi::rendezvous(communicator, context.wait({"start-up"}));
    return std::make_shared<Monitor>(context, mpi::make_side_channel(communicator, context.wait({"start-up"})));
  });
  const auto make_transport = [&] {
    return make_mpi_transport(communicator, 0, 0, tuning.host_id, context.wait({"start-up"}));
  };
  return Access::group(start_backend(context, make_transport, tuning));
}

}  // namespace detail::host

ProcessGroup make_mpi_group(MPI_Comm communicator, const MpiOptions& options) {
  const char* host_id = std::getenv("GRADSYNC_HOST_ID");
  return detail::host::make_group(communicator, options, {.host_id = host_id == nullptr ? "" : host_id});
}

}  // namespace gradsync
