// What the factories of a backend that is not in this build answer.
#include <gradsync/config.hpp>
#include <gradsync/nccl.hpp>
#if GRADSYNC_HAS_MPI
#include <gradsync/mpi.hpp>
#endif

#include "comm/base/reject.hpp"

#if !GRADSYNC_HAS_NCCL
namespace gradsync {
namespace {

[[noreturn]] void reject_nccl() {
  detail::reject(
      "this gradsync was built without NCCL: install the CUDA Toolkit and NCCL, and build with -Dnccl=enabled");
}

}  // namespace

ProcessGroup make_nccl_group(const Store&, int, int, const NcclOptions&) { reject_nccl(); }
ProcessGroup make_nccl_group_from(ncclComm*, const NcclOptions&) { reject_nccl(); }
ProcessGroup make_nccl_group(MPI_Comm, const NcclOptions&) { reject_nccl(); }

}  // namespace gradsync
#endif
