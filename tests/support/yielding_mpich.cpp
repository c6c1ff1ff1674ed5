// Makes an idle rank of MPICH give up its core, as Open MPI does with mpi_yield_when_idle. MPICH on UCX has no such
// setting, so with more ranks than cores each of its blocking calls would take several time slices.
#include <dlfcn.h>
#include <sched.h>

extern "C" unsigned ucp_worker_progress(void* worker) {
  static const auto progress = reinterpret_cast<unsigned (*)(void*)>(dlsym(RTLD_NEXT, "ucp_worker_progress"));
  const unsigned events = progress(worker);
  if (events == 0) sched_yield();
  return events;
}
