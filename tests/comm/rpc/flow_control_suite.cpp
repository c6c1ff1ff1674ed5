// What happens when there are more calls, or larger ones, than a worker can take.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "comm/rpc/pool.hpp"
#include "tests/comm/rpc/workers.hpp"
#include "tests/support/scarcity.hpp"

namespace gradsync::test {
namespace {

constexpr std::size_t kWindowBytes = std::size_t{1} << 20;

class FlowControl : public Workers {
 protected:
  Message zeros(std::size_t size_bytes) { return {.tensors = {tensor(Values(size_bytes / sizeof(float)))}}; }

  /// Registers the handler "count", which counts its runs.
  void count_runs() {
    agent().handle("count", [&](const Request&) { return ++runs_, Message(); });
  }

  std::atomic<int> runs_ = 0;
};

using HostFlowControl = FlowControl;

TEST_P(FlowControl, AFastCallerWaitsAndATensorLargerThanTheWindowIsStillSent) {
  open({.threads = 1, .max_in_flight_bytes = kWindowBytes});
  count_runs();
  run_on_rank_0([&] {
    const Message quarter = zeros(kWindowBytes / 4);
    std::vector<rpc::Future> futures;
    for (int call = 0; call < 60; ++call) {
      futures.push_back(agent().call_async(1, "count", call == 30 ? zeros(3 * kWindowBytes) : quarter));
      // Besides the four in the window, one may be running and the reply of one being handed over.
      EXPECT_LE(std::ranges::count(futures, false, &rpc::Future::done), 6);
    }
    for (const rpc::Future& future : futures) future.get();
  });
  EXPECT_EQ(runs_, rank_ == 1 ? 60 : 0);
}

TEST_P(HostFlowControl, AWaitEndsAtItsDeadlineAndCallsThatTimedOutStillCount) {
  open({.max_in_flight_bytes = kWindowBytes});
  count_runs();
  // Worker 1 does not start to serve before the barrier, so it holds all that it is sent.
  if (rank_ == 0) {
    const auto call = [&] { agent().call(1, "echo", zeros(kWindowBytes / 2), {.timeout = 50ms}); };
    for (int i = 0; i < 2; ++i) EXPECT_TRUE(fails_on<CallTimeout>(1, call));
    EXPECT_TRUE(fails_on<CallTimeout>(1, [&] { agent().call(1, "count", {}, {.timeout = 100ms}); },
                                      {"`max_in_flight_bytes`, so it was not sent"}));
    EXPECT_EQ(agent().call(0, "echo", {"elsewhere"}).bytes, "elsewhere");
  }
  world::barrier();
  run_on_rank_0([&] { agent().call(1, "count"); });
  EXPECT_EQ(runs_, rank_ == 1 ? 1 : 0);
}

TEST_P(FlowControl, WorkersThatFloodEachOtherWithNestedCallsDoNotDeadlock) {
  open({.threads = 1, .max_in_flight_bytes = 1});
  count_runs();
  agent().handle("bounce", [&](Request request) {
    if (request.bytes.empty()) return echo(request);
    request.bytes.pop_back();
    agent().call_async(request.caller, "count");
    return agent().call(request.caller, "bounce", echo(request));
  });
  const Tensor x = parameter(Values(20'000, 1));
  const Context context(engine());
  std::vector<rpc::Future> futures;
  futures.reserve(12);
  for (int call = 0; call < 12; ++call) futures.push_back(agent().call_async(call % 3, "bounce", {"xxx", {x}}));
  for (const rpc::Future& future : futures) backward(context, future.get().tensors.at(0));
  EXPECT_TRUE(same(gradient_of(x), Values(20'000, 12)));
  agent().shutdown();
  EXPECT_EQ(runs_, 36);
}

TEST_P(HostFlowControl, AHandlerWhoseRequestFillsTheWindowMayWaitForALaterCall) {
  open({.max_in_flight_bytes = kWindowBytes});
  count_runs();
  agent().handle("wait",
                 [&](const Request&) { return Message{eventually([&] { return runs_ == 1; }) ? "met" : "alone"}; });
  run_on_rank_0([&] {
    const rpc::Future waiting = agent().call_async(1, "wait", zeros(kWindowBytes));
    agent().call(1, "count");
    EXPECT_EQ(waiting.get().bytes, "met");
  });
}

TEST_P(HostFlowControl, RepliesDoNotPileUpForACallerThatDoesNotReceiveThem) {
  open({.threads = 1, .max_in_flight_bytes = kWindowBytes});
  agent().handle("large", [&](const Request&) { return ++runs_, zeros(kWindowBytes / 2); });
  const pid_t caller = pid_of(0);
  std::vector<rpc::Future> futures;
  for (int call = 0; rank_ == 0 && call < 20; ++call) futures.push_back(agent().call_async(1, "large"));
  world::barrier();
  if (rank_ == 0) raise(SIGSTOP);
  if (rank_ == 1) {
    EXPECT_TRUE(eventually([&] { return is_stopped(caller); }));
    agent().start();
    EXPECT_TRUE(eventually([&] { return runs_ >= 2; }));
    // The one thread is free for other callers.
    for (int call = 0; call < 20; ++call) agent().call(1, "echo");
    EXPECT_EQ(runs_, 2);
    kill(caller, SIGCONT);
  }
  for (const rpc::Future& future : futures) EXPECT_EQ(future.get().tensors.size(), 1);
  agent().shutdown();
}

TEST_P(HostFlowControl, ARequestThatWasReadAfterItsTimeoutIsNeverHandled) {
  count_runs();
  const pid_t callee = pid_of(1);
  if (rank_ == 1) raise(SIGSTOP);
  run_on_rank_0([&] {
    EXPECT_TRUE(eventually([&] { return is_stopped(callee); }));
    EXPECT_TRUE(fails_on<CallTimeout>(1, [&] { agent().call(1, "count", zeros(kWindowBytes), {.timeout = 300ms}); }));
    // The call has timed out, so the caller may now overwrite the tensor, although it has not been sent yet.
    kill(callee, SIGCONT);
    agent().call(1, "echo");
  });
  EXPECT_EQ(runs_, 0);
}

TEST_P(HostFlowControl, AMessageThatDoesNotFitFailsItsCallAlone) {
  open({.threads = 1});
  // This tensor is never written to, so it takes only address space.
  const Tensor huge = agent().allocate(MemoryLimit::kTooManyBytes, DType::u8);
  agent().handle("huge", [&](const Request&) { return Message{.tensors = {{huge.buffer, std::make_shared<int>()}}}; });
  if (rank_ == 1) {
    const MemoryLimit limit;
    world::barrier();
    const rpc::Future result = agent().call_async(2, "huge");
    const rpc::Future behind = agent().call_async(2, "echo", {.tensors = {tensor(Values(50'000, 3))}});
    EXPECT_TRUE(fails_on(1, [&] { result.get(); }, {"could not receive a message from worker \"w2\"", "allocating"}));
    EXPECT_TRUE(same(read(behind.get().tensors.at(0)), Values(50'000, 3)));
    EXPECT_TRUE(fails_on(1, [&] { agent().call(2, "echo", {.tensors = {{huge.buffer}}}); }, {"could not send"}));
    return agent().shutdown();
  }
  world::barrier();
  run_on_rank_0([&] {
    const Message fits{std::string(100'000, 'x'), {tensor(Values(50'000, 7))}};
    const rpc::Future argument = agent().call_async(1, "echo", {fits.bytes, {fits.tensors[0], huge}});
    const Message reply = agent().call(1, "echo", fits);
    EXPECT_EQ(reply.bytes, fits.bytes);
    EXPECT_TRUE(same(read(reply.tensors.at(0)), Values(50'000, 7)));
    EXPECT_TRUE(fails_on(1, [&] { argument.get(); }, {"could not receive a message from worker \"w0\"", "allocating"}));
  });
}

TEST_P(HostFlowControl, WithNoThreadToStartCallsShareOneAndANestedCallFails) {
  agent().handle("nest", [&](const Request&) { return agent().call(rank_, "echo"); });
  const NoMoreThreads none;
  world::barrier();
  run_on_rank_0([&] {
    std::vector<rpc::Future> futures;
    futures.reserve(50);
    for (int call = 0; call < 50; ++call) futures.push_back(agent().call_async(1, "echo", {"on"}));
    for (const rpc::Future& future : futures) EXPECT_EQ(future.get().bytes, "on");
    EXPECT_TRUE(fails_on(1, [&] { agent().call(1, "nest"); }, {"no thread could be started"}));
    EXPECT_EQ(agent().call(1, "echo", {"still"}).bytes, "still");
  });
}

TEST(Pools, DoNotKeepBlocksOfEverySizeThatWasEverUsed) {
  std::size_t held_bytes = 0;
  const auto allocate = [&](std::size_t size_bytes) {
    held_bytes += size_bytes;
    return std::shared_ptr<void>(nullptr, [&held_bytes, size_bytes](void*) { held_bytes -= size_bytes; });
  };
  const auto pool = std::make_shared<detail::remote::Pool>(allocate, ~std::size_t{0});
  constexpr std::size_t kLargestBytes = std::size_t{1} << 30;
  for (std::size_t size_bytes = kLargestBytes; size_bytes > 0; size_bytes -= kLargestBytes / 64) {
    pool->take(size_bytes);
    EXPECT_LE(held_bytes, 3 * kLargestBytes);
  }
}

GRADSYNC_RUN_WITH_WORKERS(FlowControl, false, true);
GRADSYNC_RUN_WITH_WORKERS(HostFlowControl, false);

}  // namespace
}  // namespace gradsync::test
