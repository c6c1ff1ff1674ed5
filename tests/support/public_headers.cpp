// Checks that the public headers compile as C++17, and with nvcc.
#include <gradsync/autograd.hpp>
#include <gradsync/nccl.hpp>
#include <gradsync/planning.hpp>
#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>
#if GRADSYNC_HAS_MPI
#include <gradsync/mpi.hpp>
#endif
#if GRADSYNC_HAS_RPC
#include <gradsync/rpc_mpi.hpp>
#endif

namespace gradsync::test {

bool use_the_headers(const ProcessGroup& group, const Trace& trace) {
  const StreamGuard guard(group.device(), Stream());
  Reducer reducer(group, trace.parameters);
  predict(trace, CostModel(), Scenario());
  reducer.begin();
  group.allreduce({Buffer(), Buffer()}).wait();
  return reducer.finish().used(0);
}

}  // namespace gradsync::test
