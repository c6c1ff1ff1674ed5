#include "comm/nccl/start_from_mpi.hpp"

#include "comm/mpi/checks.hpp"
#include "comm/mpi/side_channel.hpp"
#include "comm/nccl/nccl_backend.hpp"

namespace gradsync {
namespace detail::nccl {
namespace {

/// Uses MPI on this thread alone, since the caller may have asked for no more. So the calls are the non-blocking
/// ones, which can be given up on; what they write to is then never released.
ncclUniqueId share_id(MPI_Comm communicator, const Context& context) {
  const auto id = std::make_shared<ncclUniqueId>();
  if (context.rank == 0) check(ncclGetUniqueId(id.get()), "ncclGetUniqueId");
  // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the request is completed by MPI_Test
  MPI_Request request = MPI_REQUEST_NULL;
  // Not a broadcast, which some ranks could leave while one has not come.
  mpi::check(MPI_Iallreduce(MPI_IN_PLACE, id.get(), sizeof(ncclUniqueId), MPI_BYTE, MPI_BOR, communicator, &request),
             "MPI_Iallreduce");
  const Wait wait = context.wait({"start-up"});
  const bool in_time = wait.until([&] {
    int finished = 0;
    mpi::check(MPI_Test(&request, &finished, MPI_STATUS_IGNORE), "MPI_Test");
    return finished != 0;
  });
  if (!in_time) {
    keep_forever(id);
    mpi::time_out_with_roll_call(communicator, wait);
  }
  return *id;
  // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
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
