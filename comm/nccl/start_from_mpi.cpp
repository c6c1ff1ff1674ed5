#include "comm/nccl/start_from_mpi.hpp"

#include "comm/mpi/checks.hpp"
#include "comm/nccl/nccl_backend.hpp"

namespace gradsync {
namespace detail::nccl {
namespace {

/// Uses MPI on this thread alone, since the caller may have asked for no more. So the calls are the non-blocking
/// ones, which can be given up on; what they write to is then never released.
ncclUniqueId broadcast_id(MPI_Comm communicator, const Context& context) {
  const auto id = std::make_shared<ncclUniqueId>();
  if (context.rank == 0) check(ncclGetUniqueId(id.get()), "ncclGetUniqueId");
  // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the request is completed by MPI_Test
  MPI_Request request = MPI_REQUEST_NULL;
  mpi::check(MPI_Ibcast(id.get(), sizeof(ncclUniqueId), MPI_BYTE, 0, communicator, &request), "MPI_Ibcast");
  const Wait wait = context.wait({"start-up"});
  const bool in_time = wait.until([&] {
    int finished = 0;
    mpi::check(MPI_Test(&request, &finished, MPI_STATUS_IGNORE), "MPI_Test");
    return finished != 0;
  });
  if (!in_time) {
    keep_forever(id);
    wait.time_out("not every rank of the communicator has made the call");
  }
  return *id;
  // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
}

}  // namespace

ProcessGroup make_group(MPI_Comm communicator, const NcclOptions& options, const Tuning& tuning) {
  const auto place = mpi::place_in(communicator, "make_nccl_group");
  const Context context = make_context("make_nccl_group", place.rank, place.size, options);
  const ncclUniqueId id = context.or_fail([&] { return broadcast_id(communicator, context); });
  return Access::group(make_backend(context, Communicator::join(id, context), tuning));
}

}  // namespace detail::nccl

ProcessGroup make_nccl_group(MPI_Comm communicator, const NcclOptions& options) {
  return detail::nccl::make_group(communicator, options, {});
}

}  // namespace gradsync
