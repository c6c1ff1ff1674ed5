#include <thread>

#include "comm/device/device_checks.hpp"
#include "comm/rpc/core.hpp"
#include "tests/comm/rpc/workers.hpp"

namespace gradsync::test {
namespace {

constexpr Device kHost = Device::host();
constexpr Device kFirst = Device::cuda(0);
constexpr Device kSecond = Device::cuda(1);

class DeviceMaps : public Workers {
 protected:
  void SetUp() override {
    if (!world::all(device_count() >= 2)) GTEST_SKIP() << "fewer than 2 GPUs";
    Workers::SetUp();
    machine(kFirst);
    machine(kSecond);
    // Clear the fixture's device maps, so that a gradient can only come back by the reverse of its caller's map.
    for (const int worker : {0, 1, 2}) agent().map_devices(worker, {});
    // The handler scales each tensor by a factor that reveals the device on which it arrived.
    agent().handle("by device", [&](Request request) -> Message {
      for (Tensor& x : request.tensors) x = scale(x, x.buffer.device.is_host() ? 5 : 2 + x.buffer.device.index());
      return echo(request);
    });
  }

  void expect_factors(const std::vector<Device>& devices, const Values& factors) {
    Message request;
    for (const Device device : devices) request.tensors.push_back(parameter({1, 10}, device));
    const Context context(engine());
    const Message reply = agent().call(2, "by device", request);
    // Backward must use the map that the receive nodes saved, and not the current one.
    agent().map_devices(2, {});
    std::vector<autograd::Root> roots;
    roots.reserve(reply.tensors.size());
    for (const Tensor& y : reply.tensors) roots.push_back({y, tensor({1, -1}, y.buffer.device)});
    autograd::backward(context, roots);
    for (std::size_t i = 0; i < devices.size(); ++i) {
      EXPECT_EQ(reply.tensors.at(i).buffer.device, devices[i]);
      EXPECT_EQ(read(reply.tensors[i]), (Values{factors[i], 10 * factors[i]}));
      EXPECT_EQ(gradient_of(request.tensors[i]), (Values{factors[i], -factors[i]}));
    }
  }
};

TEST_P(DeviceMaps, OfTwoCallersToOneWorkerAreEachReversed) {
  if (rank_ == 0) agent().map_devices(2, {{kFirst, kSecond}, {kSecond, kFirst}});
  if (rank_ == 1) agent().map_devices(2, {{kFirst, kFirst}, {kSecond, kSecond}});
  if (rank_ < 2) expect_factors({kFirst, kHost, kSecond}, rank_ == 0 ? Values{3, 5, 2} : Values{2, 5, 3});
  agent().shutdown();
}

TEST_P(DeviceMaps, MayLeadToTheHostAndFromIt) {
  if (rank_ == 0) agent().map_devices(2, {{kSecond, kHost}});
  if (rank_ == 1) agent().map_devices(2, {{kHost, kSecond}});
  if (rank_ == 0) expect_factors({kSecond}, {5});
  if (rank_ == 1) expect_factors({kHost}, {3});
  agent().shutdown();
}

TEST_P(DeviceMaps, ThatLackADeviceOrCannotBeReversedAreRejected) {
  agent().handle("elsewhere", [&](const Request&) { return Message{.tensors = {tensor({1}, kFirst)}}; });
  run_on_rank_0([&] {
    EXPECT_TRUE(throws<UsageError>([&] { agent().map_devices(2, {{kFirst, kFirst}, {kSecond, kFirst}}); },
                                   {"cannot be reversed: both CUDA device 0 and CUDA device 1 go to CUDA device 0"}));
    EXPECT_TRUE(
        throws<UsageError>([&] { agent().map_devices(2, {{Device::cuda(99), kFirst}}); }, {"no CUDA device 99"}));
    agent().map_devices(2, {{kFirst, kSecond}});
    EXPECT_TRUE(
        throws<UsageError>([&] { remote(2, "echo", tensor({1}, kSecond)); }, {"\"w2\"", "is on CUDA device 1"}));
    EXPECT_TRUE(fails_on(2, [&] { remote(2, "elsewhere"); }, {"reply to worker \"w0\"", "is on CUDA device 0"}));
    agent().map_devices(2, {{kFirst, Device::cuda(99)}});
    EXPECT_TRUE(fails_on(2, [&] { remote(2, "echo", tensor({1}, kFirst)); }, {"no CUDA device 99"}));
  });
}

class RpcStreams : public Workers {
 protected:
  /// Returns the agent's stream for host-to-device copies on this worker's device.
  Stream inbound() {
    const auto core = detail::remote::Access::core(agent());
    return detail::remote::stream_of(core->devices().of(device_).unstage({.device = device_}, {}));
  }

  /// Sleeps, so that work which lacks a stream dependency has time to run too early.
  static void let_streams_run() { std::this_thread::sleep_for(200ms); }
};

TEST_P(RpcStreams, TheForwardStreamWaitsForAGradientThatArrivesLate) {
  const Stream forward = machine(device_).new_stream();
  run_on_rank_0([&] {
    const Tensor x = parameter({1, 1});
    for (const double seed : {1, 7}) {
      const Context context(engine());
      const Tensor y = remote(1, "echo", [&] {
        const StreamGuard guard(device_, forward);
        return scale(x, 3);
      }());
      const autograd::Root root{y, tensor({seed, seed})};
      // The first round only fills the pools, since allocating may wait for a closed gate.
      std::optional<Gate> gate;
      if (seed > 1) gate.emplace(inbound());
      autograd::backward(context, {root});
      let_streams_run();
      EXPECT_EQ(machine(device_).idle(forward), !gate);
      gate.reset();
      EXPECT_EQ(gradient_of(x), Values(2, 3 * seed));
    }
  });
}

TEST_P(RpcStreams, ATensorIsSentAfterItsProducerAndDelaysNoOtherTensor) {
  const Stream slow = machine(device_).new_stream();
  run_on_rank_0([&] {
    const Tensor source = tensor({4});
    const Tensor other = tensor({5});
    Tensor x = tensor({0});
    x.stream = slow;
    Gate gate(slow);
    machine(device_).copy(x.buffer, source.buffer, slow);
    const rpc::Future future = agent().call_async(1, "echo", {.tensors = {x}});
    EXPECT_EQ(read(remote(1, "echo", other)), Values{5});
    EXPECT_TRUE(
        fails_on<CallTimeout>(0, [&] { agent().call(1, "echo", {.tensors = {x}}, {.timeout = 200ms}); }, {"stream"}));
    EXPECT_FALSE(future.done());
    gate.open();
    EXPECT_EQ(read(future.get().tensors.at(0)), Values{4});
  });
}

TEST_P(RpcStreams, ATensorWithNoOwnerMayBeOverwrittenOnItsStreamAtOnce) {
  run_on_rank_0([&] {
    const Tensor x = tensor({0});
    std::vector<Tensor> values;
    std::vector<rpc::Future> futures;
    values.reserve(40);
    futures.reserve(40);
    for (int i = 0; i < 40; ++i) values.push_back(tensor({1.0 * i}));
    Gate gate(current_stream(device_));
    for (const Tensor& value : values) {
      machine(device_).copy(x.buffer, value.buffer);
      futures.push_back(agent().call_async(1, "echo", {.tensors = {{x.buffer}}}));
    }
    gate.open();
    for (double i = 0; const rpc::Future& future : futures) EXPECT_EQ(read(future.get().tensors.at(0)), Values{i++});
  });
}

TEST_P(RpcStreams, MemoryIsNotReusedWhileAStreamHasYetToReadIt) {
  const Stream slow = machine(device_).new_stream();
  run_on_rank_0([&] {
    const Tensor copy = tensor({0});
    const Tensor first = tensor({1});
    const Tensor second = tensor({2});
    Gate gate(slow);
    {
      const rpc::Future future = agent().call_async(1, "echo", {.tensors = {first}});
      const StreamGuard guard(device_, slow);
      machine(device_).copy(copy.buffer, future.get().tensors.at(0).buffer);
    }
    let_streams_run();
    std::vector<Tensor> later(4);
    for (Tensor& one : later) EXPECT_EQ(read(one = remote(1, "echo", second)), Values{2});
    gate.open();
    EXPECT_EQ(machine(device_).read(copy.buffer, slow), Values{1});
  });
}

TEST_P(RpcStreams, AGradientsOwnerIsHeldUntilItsStreamHasReadIt) {
  run_on_rank_0([&] {
    const Tensor x = parameter({0});
    const Tensor values = tensor({3});
    auto owner = std::make_shared<int>();
    const std::weak_ptr<int> held = owner;
    const Context context(engine());
    backward(context, x);
    Gate gate(current_stream(device_));
    autograd::backward(context, {{x, Tensor{values.buffer, std::exchange(owner, {})}}});
    let_streams_run();
    EXPECT_FALSE(held.expired());
    gate.open();
    EXPECT_EQ(gradient_of(x), Values{4});
    EXPECT_TRUE(eventually([&] { return held.expired(); }));
  });
}

TEST_P(RpcStreams, AHandlerRunsWithTheDeviceAndStreamOfItsRegistration) {
  const Stream own = current_stream(device_);
  agent().handle("where", [&](const Request&) {
    return Message{detail::chosen_device() == device_ && current_stream(device_) == own ? "here" : "elsewhere"};
  });
  run_on_rank_0([&] { EXPECT_EQ(agent().call(2, "where").bytes, "here"); });
}

GRADSYNC_RUN_WITH_WORKERS(DeviceMaps, true);
GRADSYNC_RUN_WITH_WORKERS(RpcStreams, true);

}  // namespace
}  // namespace gradsync::test
