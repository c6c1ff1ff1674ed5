#include <malloc.h>

#include <deque>
#include <set>
#include <thread>

#include "tests/comm/rpc/workers.hpp"

namespace gradsync::test {
namespace {

class Contexts : public Workers {
 protected:
  std::string current() { return std::to_string(engine().current().value_or(0)); }

  /// Collective. Returns whether every worker soon holds no context.
  bool all_hold_none() {
    world::barrier();
    return world::all(eventually([&] { return engine().contexts() == 0; }));
  }
};

TEST_P(Contexts, HaveUniqueIdsThatEveryRequestCarries) {
  agent().handle("which", [&](const Request& request) {
    return request.bytes.empty() ? Message{current()} : agent().call(2, "which");
  });
  std::deque<Context> contexts;
  const std::string first = std::to_string(contexts.emplace_back(engine()).id());
  const std::string second = std::to_string(contexts.emplace_back(engine()).id());
  EXPECT_EQ(agent().call(1, "which", {"nested"}).bytes, second);
  std::jthread([&] {
    EXPECT_EQ(agent().call(1, "which").bytes, "0");
    const Context joined(engine(), contexts[0].id());
    EXPECT_EQ(agent().call(1, "which").bytes, first);
  }).join();
  contexts.pop_front();
  EXPECT_EQ(current(), second);
  contexts.clear();
  EXPECT_EQ(current(), "0");
  EXPECT_TRUE(throws<UsageError>([&] { const Context late(engine(), std::stoull(first)); }, {"has ended"}));

  std::set<std::string> ids;
  for (const std::string& id : {first, second}) std::ranges::copy(world::gather(id), std::inserter(ids, ids.end()));
  EXPECT_EQ(ids.size(), 6);
  EXPECT_TRUE(all_hold_none());
  agent().shutdown();
}

TEST_P(Contexts, AreCurrentInEveryNodeAndNotInheritedByALaterThread) {
  std::unique_ptr<Context> orphan;
  std::jthread([&] { orphan = std::make_unique<Context>(engine()); }).join();
  std::jthread([&] { EXPECT_EQ(current(), "0"); }).join();
  agent().handle("layer", [&](const Request& request) {
    return Message{.tensors = {scale(request.tensors[0], 1, [this, id = current()] { EXPECT_EQ(current(), id); })}};
  });
  run_on_rank_0([&] {
    const Context context(engine());
    const Tensor y = remote(1, "layer", remote(0, "layer", parameter({1})));
    const Context other(engine());
    backward(context, y);
  });
}

TEST_P(Contexts, TenThousandLeakNoMemory) {
  const Tensor weight = parameter(Values(64, 1));
  // The handler forwards a call round the ring of workers, one hop for each byte of the request.
  agent().handle("ring", [&](Request request) -> Message {
    if (request.bytes.empty()) return {.tensors = {request.tensors.empty() ? weight : add(weight, request.tensors[0])}};
    request.bytes.pop_back();
    return agent().call((rank_ + 1) % 3, "ring", echo(request));
  });
  agent().start();
  const auto heap_after = [&](int count) {
    for (int i = 0; rank_ == 0 && i < count; ++i) {
      const Context context(engine());
      if (i % 4 == 0) agent().call(2, "echo");
      if (i % 4 == 1) agent().call_async(1, "ring", {"x"});
      if (i % 4 == 2) agent().call(1, "ring", {"xxx"});
      if (i % 4 == 3) backward(context, agent().call(1, "ring", {"x", {weight}}).tensors.at(0));
    }
    // MPI's barrier would spin, and take the cores from the agents.
    std::atomic<bool> over = false;
    agent().handle("over " + std::to_string(count), [&](const Request&) { return over = true, Message(); });
    for (int worker = 0; rank_ == 0 && worker < 3; ++worker) agent().call(worker, "over " + std::to_string(count));
    while (!over) std::this_thread::sleep_for(10ms);
    EXPECT_TRUE(all_hold_none());
    return mallinfo2().uordblks + mallinfo2().hblkhd;
  };
  const std::size_t before = heap_after(2000);
  // The margin is small enough to catch a leak of 16 bytes for each context.
  EXPECT_LT(heap_after(10'000), before + 160'000);
  agent().shutdown();
}

TEST_P(Contexts, AreNotRecreatedByACallThatWasInFlight) {
  const Tensor weight = parameter({1});
  agent().handle("count", [&](const Request&) { return Message{std::to_string(engine().contexts()), {weight}}; });
  agent().handle("outlive", [&](const Request&) {
    EXPECT_TRUE(eventually([&] { return engine().contexts() == 0; }));
    return agent().call(2, "count");
  });
  agent().start();
  if (rank_ == 0) {
    auto context = std::make_unique<Context>(engine());
    const rpc::Future future = agent().call_async(1, "outlive");
    context.reset();
    const Message reply = future.get();
    EXPECT_EQ(reply.bytes, "0");
    const Context next(engine());
    EXPECT_TRUE(fails_on(0, [&] { backward(next, reply.tensors.at(0)); },
                         {"a tensor from worker \"w1\"", "in another context"}));
  }
  EXPECT_TRUE(all_hold_none());
  agent().shutdown();
}

TEST_P(Contexts, AreNotRecreatedByARequestThatArrivesAfterTheirEnd) {
  // With one thread, the second request waits behind the first, and the context's release overtakes it.
  open({.threads = 1});
  agent().handle("count", [&](const Request&) {
    EXPECT_TRUE(eventually([&] { return engine().contexts() == 0; }));
    return Message{current()};
  });
  run_on_rank_0([&] {
    auto context = std::make_unique<Context>(engine());
    const std::string id = current();
    const std::array futures{agent().call_async(1, "count"), agent().call_async(1, "count")};
    context.reset();
    for (const rpc::Future& future : futures) EXPECT_EQ(future.get().bytes, id);
  });
}

GRADSYNC_RUN_WITH_WORKERS(Contexts, false);

}  // namespace
}  // namespace gradsync::test
