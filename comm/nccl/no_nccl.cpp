// The NCCL factories of a build without NCCL.
#include <gradsync/nccl.hpp>

#if GRADSYNC_HAS_MPI
#include <gradsync/mpi.hpp>
#endif

#include "comm/base/reject.hpp"

namespace gradsync {
namespace {

[[noreturn]] void reject_nccl() {
  detail::reject(
      "this gradsync was built without NCCL: install the CUDA Toolkit and NCCL, and build with -Dnccl=enabled");
}

}  // namespace

ProcessGroup make_nccl_group(const Store&, int, int, const NcclOptions&) { reject_nccl(); }
ProcessGroup make_nccl_group_from(ncclComm*, const NcclOptions&) { reject_nccl(); }
#if GRADSYNC_HAS_MPI
ProcessGroup make_nccl_group(MPI_Comm, const NcclOptions&) { reject_nccl(); }
#endif

}  // namespace gradsync
