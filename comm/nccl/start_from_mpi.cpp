#include "comm/nccl/start_from_mpi.hpp"

#include <bit>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/rendezvous.hpp"
#include "comm/bootstrap/mpi/side_channel.hpp"
#include "comm/nccl/nccl_backend.hpp"

namespace gradsync {
namespace detail::nccl {
namespace {

/// Broadcasts NCCL's unique id. It calls MPI on this thread only, since MPI may lack MPI_THREAD_MULTIPLE.
ncclUniqueId share_id(MPI_Comm communicator, const Context& context) {
  ncclUniqueId id{};
  if (context.rank == 0) check(api().ncclGetUniqueId(&id), "ncclGetUniqueId");
  return std::bit_cast<ncclUniqueId>(
      mpi::rendezvous(communicator, context.wait({"start-up"}), std::bit_cast<mpi::RendezvousPayload>(id)));
}

}  // namespace

ProcessGroup make_group(MPI_Comm communicator, const NcclOptions& options, const Tuning& tuning) {
  const auto place = mpi::place_in(communicator, "make_nccl_group");
  const Context context = make_context("make_nccl_group", place.rank, place.size, options);
  const ncclUniqueId id = context.or_fail([&] { return share_id(communicator, context); });
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  auto channel = context.or_fail([&] {
    return level == MPI_THREAD_MULTIPLE ? mpi::make_side_channel(communicator, context.wait({"start-up"})) : nullptr;
  });
  return start_group(
      context, std::move(channel), [&](const Context& monitored) { return Communicator::join(id, monitored, options); },
      tuning);
}

}  // namespace detail::nccl

ProcessGroup make_nccl_group(MPI_Comm communicator, const NcclOptions& options) {
  return detail::nccl::make_group(communicator, options, {});
}

}  // namespace gradsync
