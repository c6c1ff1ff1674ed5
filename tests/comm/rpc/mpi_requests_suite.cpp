// Counts the agent's MPI requests through MPI's profiling interface.
#include <mpi.h>

#include "tests/comm/rpc/workers.hpp"

namespace {

/// The number of MPI requests that have started and not completed. A freed or cancelled request stays in this count.
std::atomic<int> pending_requests = 0;
std::atomic<int> peak_pending_requests = 0;

int count_start(int status) {
  const int now = ++pending_requests;
  for (int peak = peak_pending_requests; now > peak && !peak_pending_requests.compare_exchange_weak(peak, now);) {
  }
  return status;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): MPI's own names
int MPI_Isend(const void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm group, MPI_Request* request) {
  return count_start(PMPI_Isend(data, count, type, peer, tag, group, request));
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int peer, int tag, MPI_Comm group, MPI_Request* request) {
  return count_start(PMPI_Irecv(data, count, type, peer, tag, group, request));
}

int MPI_Imrecv(void* data, int count, MPI_Datatype type, MPI_Message* message, MPI_Request* request) {
  return count_start(PMPI_Imrecv(data, count, type, message, request));
}

int MPI_Iallreduce(const void* input, void* output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group,
                   MPI_Request* request) {
  return count_start(PMPI_Iallreduce(input, output, count, type, op, group, request));
}

int MPI_Ibarrier(MPI_Comm group, MPI_Request* request) { return count_start(PMPI_Ibarrier(group, request)); }

int MPI_Test(MPI_Request* request, int* finished, MPI_Status* status) {
  const bool active = *request != MPI_REQUEST_NULL;
  const int result = PMPI_Test(request, finished, status);
  if (active && *finished != 0) --pending_requests;
  return result;
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

namespace gradsync::test {
namespace {

TEST(MpiRequests, AreFewHoweverManyCallsAreInFlight) {
  const int before = peak_pending_requests = pending_requests.load();
  rpc::Agent agent = rpc::make_agent(MPI_COMM_WORLD);
  agent.handle("echo", echo);
  // The request is over MPI's eager limit, so each send stays pending until the receiver has matched it.
  const Message request{std::string(5000, 'x')};
  std::vector<rpc::Future> futures;
  for (int call = 0; world::rank() == 0 && call < 5000; ++call) futures.push_back(agent.call_async(1, "echo", request));
  for (const rpc::Future& future : futures) ASSERT_EQ(future.get().bytes, request.bytes);
  agent.shutdown();
  // The bound allows 128 sends to each peer, and as many receives.
  EXPECT_LE(peak_pending_requests - before, 2 * 3 * 128);
  EXPECT_EQ(pending_requests, before);
}

TEST(MpiRequests, AreAllCompletedAfterTimeoutsAndAWorkerThatLeaves) {
  const int before = pending_requests;
  const std::vector<float> values(1 << 16);
  const Message large{std::string(100'000, 'x'), {{{const_cast<float*>(values.data()), values.size()}}}};
  const auto work = [&] {
    rpc::Agent agent = rpc::make_agent(MPI_COMM_WORLD);
    agent.handle("echo", echo);
    for (int call = 0; call < 9; ++call) agent.call_async(call % 3, "echo", large, {.timeout = call < 6 ? 1ms : 60s});
    if (world::rank() == 1) throw GroupError("out of data", {1});
    agent.shutdown();
  };
  EXPECT_TRUE(blames({1}, work));
  EXPECT_EQ(pending_requests, before);
}

}  // namespace
}  // namespace gradsync::test
