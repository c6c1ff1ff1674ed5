#include "comm/host/host_backend.hpp"

#include "comm/health/monitor.hpp"
#include "comm/host/worker.hpp"

namespace gradsync::detail::host {
namespace {

Capabilities host_capabilities(const Engine& engine) {
  return {.name = engine.transport().names().backend,
          .always_deterministic = engine.one_host(),
          .reduces_host_memory = true,
          .why_not_captured = "the host takes part in every operation of this backend"};
}

class HostBackend final : public Backend {
 public:
  HostBackend(const Context& context, std::shared_ptr<Engine> engine, std::shared_ptr<SharedAllocations> allocations,
              Tuning tuning, Worker::Lifetime lifetime)
      : Backend(context, host_capabilities(*engine), engine->local_work(context.device), std::make_shared<Order>()),
        tuning_(std::move(tuning)),
        allocations_(std::move(allocations)),
        engine_(std::move(engine)),
        worker_(context, engine_, lifetime) {}

  ~HostBackend() override {
    leave();
    const bool idle = worker_.quiesce();
    if (idle && context().failure->happened()) engine_->abandon();
    if (context().failure->memory_at_risk()) keep_forever(engine_);
  }

  static std::shared_ptr<Backend> start(const Context& context, const MakeTransport& make_transport,
                                        const std::shared_ptr<SharedAllocations>& allocations, const Tuning& tuning,
                                        Worker::Lifetime lifetime = Worker::Lifetime::permanent) {
    const FlightRecorder::Scope scope(*context.recorder, context.comm_id, {"start-up"});
    return context.or_fail([&] {
      auto engine = std::make_shared<Engine>(context, make_transport(), allocations, tuning);
      return std::make_shared<HostBackend>(context, std::move(engine), allocations, tuning, lifetime);
    });
  }

  void wait_stream(Stream stream, bool /*captured*/) override {
    if (DeviceBridge* bridge = engine_->bridge()) context().or_fail([&] { bridge->wait_stream(stream); });
  }

  Ticket submit(const Operation& operation) override {
    engine_->transport().require_running(operation.label.what);
    const auto enqueue = [&](const Signature& signature, const Label& label) {
      return worker_.submit(operation, label, signature);
    };
    return record_and_enqueue(operation, [&] { return operation.signature(); }, enqueue);
  }

  // The host takes part in every operation, so the only way to make a stream wait is for the host to wait.
  void make_stream_wait(Ticket ticket, Stream /*stream*/) override { worker_.wait(ticket); }
  void synchronize(Ticket ticket) override { worker_.wait(ticket); }
  bool done(Ticket ticket) override { return worker_.done(ticket); }
  void quiesce(Releasing /*releasing*/) noexcept override { worker_.quiesce(); }

  std::shared_ptr<void> allocate(std::size_t size_bytes, Memory memory) override {
    engine_->transport().require_running("allocate");
    return own_memory(size_bytes, [&](std::size_t size) {
      DeviceBridge* bridge = engine_->bridge();
      if (bridge != nullptr && memory != Memory::control) return bridge->allocate(size, memory);
      if (memory == Memory::control || memory == Memory::mapped) return host::allocate(size);
      return when_idle({"allocate"}, [&](const Wait& wait) { return engine_->allocate(size, wait); });
    });
  }

  std::shared_ptr<void> share(void* address, std::size_t size_bytes) override {
    return when_idle({"allocate"}, [&](const Wait& wait) { return engine_->share(address, size_bytes, wait); });
  }

  std::shared_ptr<Backend> split(int color, int key) override {
    std::unique_ptr<SideChannel> channel;
    auto transport = when_idle({"split"}, [&](const Wait& wait) {
      auto made = engine_->split(color, key, wait);
      channel = context().monitor->split_channel(color, made ? made->rank() : 0, made ? made->size() : 0, wait);
      return made;
    });
    if (!transport) return nullptr;
    Context part = context().for_split(transport->rank(), transport->size());
    part.monitor =
        part.or_fail([&] { return std::make_shared<Monitor>(part, std::move(channel), context().monitor.get()); });
    const auto make_transport = [&] { return std::move(transport); };
    return start(part, make_transport, std::make_shared<SharedAllocations>(), tuning_, Worker::Lifetime::on_demand);
  }

  std::shared_ptr<Backend> duplicate(Label label) override {
    auto transport = when_idle(label, [&](const Wait& wait) { return engine_->split(0, 0, wait); });
    return start(context().for_new_communicator(), [&] { return std::move(transport); }, allocations_, tuning_);
  }

  void warm_up(const std::function<std::vector<const Operation*>()>& /*list*/, Label /*label*/) override {}

 private:
  /// Uses the engine on this thread, after the operations submitted so far and before any others.
  template <class Call>
  std::invoke_result_t<Call, const Wait&> when_idle(Label label, Call call) {
    engine_->transport().require_running(label.what);
    const std::lock_guard lock(order()->mutex);
    worker_.quiesce();
    context().failure->refresh_and_check();
    const FlightRecorder::Scope scope(*context().recorder, context().comm_id, label);
    return context().or_fail([&] { return call(context().wait(scope.label())); });
  }

  Tuning tuning_;
  std::shared_ptr<SharedAllocations> allocations_;
  std::shared_ptr<Engine> engine_;
  Worker worker_;
};

}  // namespace

std::shared_ptr<Backend> start_backend(const Context& context, const MakeTransport& make_transport,
                                       const Tuning& tuning) {
  return HostBackend::start(context, make_transport, std::make_shared<SharedAllocations>(), tuning);
}

}  // namespace gradsync::detail::host
