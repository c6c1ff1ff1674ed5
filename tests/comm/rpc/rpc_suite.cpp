#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <numeric>
#include <random>
#include <thread>

#include "comm/rpc/envelope.hpp"
#include "tests/comm/rpc/workers.hpp"

namespace gradsync::test {
namespace {

using Rpc = Workers;
using HostRpc = Workers;

TEST_P(Rpc, CarriesBytesAndTensorsOfEveryTypeToOtherWorkersAndItself) {
  run_on_rank_0([&] {
    Values many(700'001);
    std::iota(many.begin(), many.end(), 0);
    Message request{std::string("a\0b", 3), {tensor(many), tensor({}), tensor({7, 8}, Device::host(), DType::i64)}};
    for (const DType dtype : kFloats) request.tensors.push_back(tensor({1, -2, 3, 0.5, 5, 6}, {}, dtype));
    request.tensors.back().shape = {2, 3};
    for (const int worker : {agent().find("w2"), 0}) {
      const Message reply = agent().call(worker, "echo", request);
      EXPECT_EQ(reply.bytes, request.bytes);
      ASSERT_EQ(reply.tensors.size(), request.tensors.size());
      for (std::size_t i = 0; i < reply.tensors.size(); ++i) {
        EXPECT_TRUE(same(read(reply.tensors[i]), read(request.tensors[i])));
        EXPECT_EQ(reply.tensors[i].buffer.dtype, request.tensors[i].buffer.dtype);
        EXPECT_EQ(reply.tensors[i].buffer.device, request.tensors[i].buffer.device);
        EXPECT_EQ(reply.tensors[i].shape, request.tensors[i].shape);
      }
    }
  });
}

TEST_P(Rpc, EachOfManyConcurrentCallsGetsItsOwnReply) {
  std::vector<rpc::Future> futures;
  const auto values_for = [&](int call) { return Values(call % 7 == 0 ? 50'000 : 3, (1000 * rank_) + call); };
  futures.reserve(200);
  for (int call = 0; call < 200; ++call) {
    futures.push_back(agent().call_async(call % 3, "echo", {.tensors = {tensor(values_for(call))}}));
  }
  for (int call = 0; const rpc::Future& future : futures) {
    EXPECT_TRUE(same(read(future.get().tensors.at(0)), values_for(call++)));
    EXPECT_TRUE(future.done());
  }
  agent().shutdown();
}

TEST_P(HostRpc, NestedCallsAndCallbacksWorkWithOneThread) {
  open({.threads = 1});
  agent().handle("bounce", [&](const Request& request) {
    if (request.bytes.empty()) return Message{"!"};
    Message reply = agent().call(request.caller, "bounce", {request.bytes.substr(1)});
    reply.bytes += std::to_string(rank_);
    return reply;
  });
  run_on_rank_0([&] {
    const rpc::Future other = agent().call_async(1, "bounce", {"xxx"});
    EXPECT_EQ(agent().call(2, "bounce", {"xxxxx"}).bytes, "!20202");
    EXPECT_EQ(other.get().bytes, "!101");
    EXPECT_TRUE(throws<CallError>([&] { agent().call(1, "bounce", {std::string(rpc::kMostDepth, 'x')}); },
                                  {"129 nested calls"}));
  });
}

TEST_P(HostRpc, AnExceptionComesBackWithTheNameOfTheWorkerWhereItBegan) {
  agent().handle("throw", [](const Request& request) -> Message {
    if (request.bytes.empty()) throw 5;
    throw std::logic_error(request.bytes);
  });
  agent().handle("relay", [&](const Request&) { return agent().call(2, "throw", {"no {} such row"}); });
  run_on_rank_0([&] {
    EXPECT_TRUE(fails_on(
        2, [&] { agent().call(1, "relay"); },
        {R"("relay" failed on worker "w1" (rank 1): "throw" failed on worker "w2" (rank 2): no {} such row)"}));
    EXPECT_TRUE(fails_on(1, [&] { agent().call(1, "throw"); }, {"an unknown exception"}));
    for (const char* name : {"missing", "backward", "releasing a context"}) {
      EXPECT_TRUE(fails_on(1, [&] { agent().call(1, name); }, {name, "no such handler"}));
    }
    EXPECT_EQ(agent().call(1, "echo", {"still"}).bytes, "still");
  });
}

TEST_P(HostRpc, ATimeoutNamesTheInnermostWorkerAndTheAgentStaysUsable) {
  std::atomic<bool> woken = false;
  agent().handle("sleep",
                 [&](const Request&) { return Message{eventually([&] { return woken.load(); }) ? "late" : ""}; });
  agent().handle("wake", [&](const Request&) { return woken = true, Message(); });
  agent().handle("relay", [&](const Request&) { return agent().call(2, "sleep"); });
  run_on_rank_0([&] {
    const rpc::Future direct = agent().call_async(2, "sleep", {}, {.timeout = 200ms});
    EXPECT_TRUE(fails_on<CallTimeout>(2, [&] { agent().call(1, "relay", {}, {.timeout = 2s}); },
                                      {"\"w2\" (rank 2) has not answered"}));
    EXPECT_TRUE(direct.done());
    agent().call(2, "wake");
    EXPECT_EQ(agent().call(2, "echo", {"mine"}).bytes, "mine");
    EXPECT_TRUE(fails_on<CallTimeout>(2, [&] { direct.get(); }, {"timed out after 0.2 s"}));
  });
}

TEST_P(HostRpc, TimeSpentSuspendedDoesNotCount) {
  const std::array suspended{pid_of(0), pid_of(1)};
  agent().handle("suspend", [&](const Request&) {
    kill(suspended[0], SIGSTOP);
    EXPECT_TRUE(eventually([&] { return is_stopped(suspended[0]); }));
    raise(SIGSTOP);
    // The caller's deadline would pass meanwhile if it had counted the pause.
    std::this_thread::sleep_for(100ms);
    return Message{"resumed"};
  });
  if (rank_ == 2) {
    EXPECT_TRUE(eventually([&] { return std::ranges::all_of(suspended, is_stopped); }));
    std::this_thread::sleep_for(2500ms);
    for (const pid_t process : suspended) kill(process, SIGCONT);
  }
  run_on_rank_0([&] { EXPECT_EQ(agent().call(1, "suspend", {}, {.timeout = 2500ms}).bytes, "resumed"); });
}

TEST_P(HostRpc, AMessageOverALimitIsRejectedBeforeItIsSent) {
  agent().handle("too much", [](const Request&) { return Message{std::string(rpc::kMostBytes + 1, 'x')}; });
  run_on_rank_0([&] {
    const Tensor four = tensor({1, 2, 3, 4});
    const auto with = [&](const std::function<void(Tensor&)>& change) {
      Message message{.tensors = {four}};
      change(message.tensors[0]);
      return message;
    };
    const std::vector<std::pair<Message, const char*>> rejected{
        {{std::string(rpc::kMostBytes + 1, 'x')}, "16777217 bytes in a message"},
        {{.tensors = std::vector(rpc::kMostTensors + 1, four)}, "4097 tensors"},
        {with([](Tensor& t) { t.buffer.count = (rpc::kMostTensorBytes / 4) + 1; }), "bytes of tensors"},
        {with([](Tensor& t) { t.buffer.count = ~std::size_t{0}; }), "elements in a tensor"},
        {with([](Tensor& t) { t.shape = {-2, -2}; }), "4 elements, but the shape [-2, -2]"},
        {with([](Tensor& t) { t.shape.assign(17, 1); }), "17 dimensions"},
        {with([](Tensor& t) { t.buffer.data = nullptr; }), "is null"}};
    for (const auto& [message, words] : rejected)
      EXPECT_TRUE(throws<UsageError>([&] { agent().call(1, "echo", message); }, {words}));
    EXPECT_TRUE(throws<UsageError>([&] { agent().call(3, "echo"); }, {"no worker 3"}));
    EXPECT_TRUE(
        throws<UsageError>([&] { agent().handle("echo", [](const Request&) { return Message(); }); }, {"already"}));
    EXPECT_TRUE(fails_on(1, [&] { agent().call(1, "too much"); }, {"16777217 bytes"}));
    const Message most{std::string(rpc::kMostBytes, 'x'), std::vector(rpc::kMostTensors, four)};
    EXPECT_EQ(read(agent().call(1, "echo", most).tensors.at(rpc::kMostTensors - 1)), read(four));
  });
}

TEST_P(HostRpc, RequestsWaitForTheStartAndATensorWithNoOwnerIsCopied) {
  if (rank_ == 1) {
    world::barrier();
    std::this_thread::sleep_for(50ms);
    agent().handle("late", echo);
  } else if (rank_ == 2) {
    world::barrier();
  }
  run_on_rank_0([&] {
    std::vector<float> mine(1 << 20, 1);
    const rpc::Future future = agent().call_async(1, "late", {.tensors = {{{mine.data(), mine.size()}}}});
    std::ranges::fill(mine, 2);
    world::barrier();
    EXPECT_TRUE(same(read(future.get().tensors.at(0)), Values(mine.size(), 1)));
  });
}

TEST_P(HostRpc, WithOneThreadTheNextHandlerMayChangeWhatTheLastReturned) {
  open({.threads = 1});
  const Tensor weight = tensor(Values(1 << 19, 0));
  agent().handle("step", [&](const Request&) {
    for (float& value : std::span(static_cast<float*>(weight.buffer.data), weight.buffer.count)) ++value;
    return Message{.tensors = {weight}};
  });
  run_on_rank_0([&] {
    const std::array futures{agent().call_async(1, "step"), agent().call_async(1, "step"),
                             agent().call_async(1, "step")};
    for (double steps = 0; const rpc::Future& future : futures) {
      EXPECT_TRUE(same(read(future.get().tensors.at(0)), Values(1 << 19, ++steps)));
    }
  });
}

TEST_P(HostRpc, AForkedChildCannotUseTheAgentAndDoesNotAffectItsParent) {
  agent().handle("relay", [&](const Request&) { return agent().call(2, "echo"); });
  agent().handle("contexts", [&](const Request&) { return Message{std::to_string(engine().contexts())}; });
  run_on_rank_0([&] {
    auto context = std::make_unique<Context>(engine());
    agent().call(1, "relay");
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      const bool rejected = throws<UsageError>([&] { agent().call(1, "echo"); }, {"forked child"});
      context.reset();
      std::ignore = rpc::Agent(std::move(agent()));
      _exit(rejected ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(agent().call(1, "contexts").bytes, "1");
  });
}

TEST_P(HostRpc, ADeleterThatBlocksHoldsUpNoCall) {
  std::atomic<int> stage = 0;
  run_on_rank_0([&] {
    agent().handle("hand out", [&](const Request&) {
      Tensor big = tensor(Values(1 << 20));
      const auto block = [&, held = big.owner](void*) {
        stage = 1;
        EXPECT_TRUE(eventually([&] { return stage == 2; }));
      };
      big.owner = {nullptr, block};
      return Message{.tensors = {big}};
    });
    agent().call_async(0, "hand out");
    EXPECT_TRUE(eventually([&] { return stage == 1; }));
    EXPECT_EQ(agent().call(2, "echo", {"on"}, {.timeout = 5s}).bytes, "on");
    stage = 2;
  });
}

TEST_P(HostRpc, ShutdownWaitsForCallsWhoseFuturesWereDropped) {
  std::atomic<int> hops = 0;
  agent().handle("hop", [&](const Request& request) {
    std::this_thread::sleep_for(5ms);
    ++hops;
    if (!request.bytes.empty()) agent().call_async((rank_ + 1) % 3, "hop", {request.bytes.substr(1)});
    return Message();
  });
  run_on_rank_0([&] { agent().call_async(1, "hop", {std::string(29, 'x')}); });
  EXPECT_EQ(hops, 10);
  EXPECT_TRUE(throws<UsageError>([&] { agent().call(0, "echo"); }, {"shut down"}));
}

TEST_P(HostRpc, ShutdownWaitsWhileAnyWorkerIsBusyAndThenNamesTheStraggler) {
  agent().handle("slow", [](const Request&) { return std::this_thread::sleep_for(1500ms), Message(); });
  // Worker 2 gets no calls for longer than shutdown's timeout, and the call of "slow" also outlasts that timeout.
  for (int round = 0; rank_ == 1 && round < 15; ++round) {
    agent().call(0, "echo");
    std::this_thread::sleep_for(100ms);
  }
  if (rank_ == 1) {
    agent().call(0, "slow");
    agent().call(2, "echo");
  }
  if (rank_ != 1) {
    EXPECT_TRUE(blames<TimeoutError>({1}, [&] { agent().shutdown({1s}); }, {"still waiting for worker \"w1\""}));
  }
  world::barrier();
  if (rank_ == 1) {
    EXPECT_TRUE(blames({0, 2}, [&] { agent().shutdown(); }, {"is gone"}));
  }
}

TEST_P(HostRpc, AWorkerWhoseAgentIsDestroyedByAnExceptionIsNotWaitedFor) {
  if (rank_ == 1) {
    EXPECT_TRUE(throws<std::logic_error>([&] {
      const rpc::Agent destroyed = std::move(agent());
      throw std::logic_error("out of data");
    }));
    return;
  }
  EXPECT_TRUE(fails_on(1, [&] { agent().call(1, "echo"); }, {"\"w1\" (rank 1) is gone"}));
  EXPECT_EQ(agent().call(2 - rank_, "echo", {"on"}).bytes, "on");
  EXPECT_TRUE(blames({1}, [&] { agent().shutdown(); }));
}

TEST(Agents, WithTheSameNameAreRejectedOnAllWorkers) {
  EXPECT_TRUE(blames({0, 2}, [] { rpc::make_agent(MPI_COMM_WORLD, {.name = world::rank() == 1 ? "b" : "a"}); },
                     {"both named \"a\""}));
}

TEST(Envelopes, ThatAreCorruptedAreRejectedOrWithinTheLimits) {
  using namespace detail::remote;
  const std::string whole = serialize({.call = 9,
                                       .bytes = "abc",
                                       .tensors = {{6, DType::f16, Device::cuda(1), {2, 3}, 4}},
                                       .handler = "f",
                                       .map = {{Device::cuda(0), Device::cuda(1)}},
                                       .context = {5}});
  EXPECT_EQ(serialize(deserialize(whole)), whole);
  EXPECT_THROW(deserialize(whole + "x"), std::runtime_error);
  for (std::size_t size = 0; size < whole.size(); ++size)
    EXPECT_THROW(deserialize(whole.substr(0, size)), std::runtime_error);
  std::mt19937 random(1);
  int rejected = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string damaged = whole;
    damaged[random() % damaged.size()] = static_cast<char>(random());
    try {
      for (const TensorInfo& tensor : deserialize(damaged).tensors) EXPECT_LE(tensor.size_bytes(), 6 * sizeof(double));
    } catch (const std::runtime_error&) {
      ++rejected;
    }
  }
  EXPECT_GT(rejected, 1000);
}

GRADSYNC_RUN_WITH_WORKERS(Rpc, false, true);
GRADSYNC_RUN_WITH_WORKERS(HostRpc, false);

}  // namespace
}  // namespace gradsync::test
