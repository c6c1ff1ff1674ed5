#include "tests/life/mpi_ledger.hpp"

#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

namespace {

struct Ledger {
  std::atomic<long> pending = 0;
  std::atomic<long> freed = 0;
  std::atomic<long> sends_cancelled = 0;
  std::atomic<long> communicators = 0;
  std::mutex mutex;
  /// The request handles that were most recently used for a receive.
  std::set<MPI_Request> receives;

  int started(int status, const MPI_Request* request, bool is_receive = false) {
    ++pending;
    const std::lock_guard lock(mutex);
    receives.erase(*request);
    if (is_receive) receives.insert(*request);
    return status;
  }

  /// Runs `test`, an MPI_Test call, and stops counting the requests that it completes as pending.
  template <class Test>
  int tested(const MPI_Request* requests, int count, Test test) {
    const auto before = std::count(requests, requests + count, MPI_REQUEST_NULL);
    const int status = test();
    pending -= std::count(requests, requests + count, MPI_REQUEST_NULL) - before;
    return status;
  }

  int made(int status, const MPI_Comm* communicator) {
    if (*communicator != MPI_COMM_NULL) ++communicators;
    return status;
  }
};

Ledger ledger;

}  // namespace

std::string gradsync::test::life::describe_ledger() {
  return fmt::format("{} requests pending, {} freed unfinished, {} sends cancelled, {} communicators left",
                     ledger.pending.load(), ledger.freed.load(), ledger.sends_cancelled.load(),
                     ledger.communicators.load());
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): MPI's names
int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request* request) {
  return ledger.started(PMPI_Isend(data, count, type, peer, tag, comm, request), request);
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request* request) {
  return ledger.started(PMPI_Irecv(data, count, type, peer, tag, comm, request), request, true);
}

int MPI_Iallreduce(const void* from, void* to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                   MPI_Request* request) {
  return ledger.started(PMPI_Iallreduce(from, to, count, type, op, comm, request), request);
}

int MPI_Ibarrier(MPI_Comm comm, MPI_Request* request) { return ledger.started(PMPI_Ibarrier(comm, request), request); }

int MPI_Test(MPI_Request* request, int* finished, MPI_Status* status) {
  return ledger.tested(request, 1, [&] { return PMPI_Test(request, finished, status); });
}

int MPI_Testall(int count, MPI_Request* requests, int* finished, MPI_Status* statuses) {
  return ledger.tested(requests, count, [&] { return PMPI_Testall(count, requests, finished, statuses); });
}

int MPI_Request_free(MPI_Request* request) {
  --ledger.pending;
  ++ledger.freed;
  return PMPI_Request_free(request);
}

int MPI_Cancel(MPI_Request* request) {
  if (const std::lock_guard lock(ledger.mutex); !ledger.receives.contains(*request)) ++ledger.sends_cancelled;
  return PMPI_Cancel(request);
}

int MPI_Comm_split(MPI_Comm comm, int color, int key, MPI_Comm* part) {
  return ledger.made(PMPI_Comm_split(comm, color, key, part), part);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm* part) {
  return ledger.made(PMPI_Comm_split_type(comm, type, key, info, part), part);
}

int MPI_Comm_free(MPI_Comm* comm) {
  --ledger.communicators;
  return PMPI_Comm_free(comm);
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
