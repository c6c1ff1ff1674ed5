#include <gradsync/mpi.hpp>

#include <cstdlib>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/side_channel.hpp"
#include "comm/device/host/memory.hpp"
#include "comm/health/monitor.hpp"
#include "comm/host/worker.hpp"
#if GRADSYNC_HAS_CUDA
#include "comm/device/cuda/runtime.hpp"
#endif

namespace gradsync {
namespace detail::mpi {
namespace {

class MpiBackend final : public Backend {
 public:
  MpiBackend(const Context& context, std::unique_ptr<Transport> transport,
             std::shared_ptr<SharedAllocations> allocations, Tuning tuning)
      : Backend(context),
        tuning_(std::move(tuning)),
        allocations_(std::move(allocations)),
        engine_(std::make_shared<Engine>(context, std::move(transport), allocations_, tuning_)),
        worker_(context, engine_) {}

  ~MpiBackend() override {
    leave();
    const bool idle = worker_.quiesce();
    if (idle && context().failure->happened()) engine_->abandon();
    if (context().failure->memory_at_risk()) keep_forever(engine_);
  }

  [[nodiscard]] std::string_view name() const override { return "mpi"; }
  [[nodiscard]] bool always_deterministic() const override { return engine_->one_host(); }
  [[nodiscard]] bool reduces_host_memory() const override { return true; }

  void wait_stream(Stream stream, bool /*captured*/) override {
    if (DeviceBridge* bridge = engine_->bridge()) context().or_fail([&] { bridge->wait_stream(stream); });
  }
  // The host takes part in every operation, so there is no ordering a stream but by waiting.
  void order(Ticket ticket, Stream /*stream*/) override { worker_.wait(ticket); }
  void synchronize(Ticket ticket) override { worker_.wait(ticket); }
  bool done(Ticket ticket) override { return worker_.done(ticket); }
  void quiesce() noexcept override { worker_.quiesce(); }

  void barrier(Stream stream) override {
    wait_stream(stream, false);
    worker_.wait(submit({.kind = Kind::barrier, .label = {"barrier"}, .device = context().device}));
  }

  void zero(std::span<const Segment> segments, DType dtype, Stream stream) override {
    if (DeviceBridge* bridge = engine_->bridge()) {
      context().or_fail([&] { bridge->zero(segments, dtype, stream); });
    } else {
      host::copy_segments(segments, dtype);
    }
  }

  std::shared_ptr<Backend> split(int color, int key) override {
    std::unique_ptr<SideChannel> channel;
    auto transport = in_turn({"split"}, [&](const Wait& wait) {
      auto made = engine_->split(color, key, wait);
      channel = context().monitor->split_channel(color, made ? made->rank() : 0, made ? made->size() : 0, wait);
      return made;
    });
    if (!transport) return nullptr;
    Context part = context().for_part(transport->rank(), transport->size());
    part.monitor = part.or_fail([&] { return std::make_shared<Monitor>(part, std::move(channel)); });
    return start(part, [&] { return std::move(transport); }, std::make_shared<SharedAllocations>(), tuning_);
  }

  std::shared_ptr<Backend> duplicate() override {
    auto transport = in_turn({"making a Reducer"}, [&](const Wait& wait) { return engine_->split(0, 0, wait); });
    return start(context().for_new_communicator(), [&] { return std::move(transport); }, allocations_, tuning_);
  }

  template <class MakeTransport>
  static std::shared_ptr<Backend> start(const Context& context, MakeTransport make_transport,
                                        std::shared_ptr<SharedAllocations> allocations, const Tuning& tuning) {
    const FlightRecorder::Scope scope(*context.recorder, context.comm_id, {"start-up"});
    return context.or_fail(
        [&] { return std::make_shared<MpiBackend>(context, make_transport(), std::move(allocations), tuning); });
  }

 private:
  void require_running(const char* call) const override {
    if (!is_running()) reject("{}: MPI_Finalize has been called", call);
  }

  [[nodiscard]] const char* why_not_captured() const override { return "the host takes part in all that MPI does"; }

  Ticket enqueue(const Operation& operation, const Label& label, const Signature& signature) override {
    return worker_.submit(operation, label, signature);
  }

  std::shared_ptr<void> obtain(std::size_t size_bytes, Memory memory) override {
    if (memory == Memory::control) return host::allocate(size_bytes);
    if (DeviceBridge* bridge = engine_->bridge()) return bridge->allocate(size_bytes);
    return in_turn({"allocate"}, [&](const Wait& wait) { return engine_->allocate(size_bytes, wait); });
  }

  /// Uses the engine on this thread, after the operations issued so far and before any others.
  template <class Call>
  std::invoke_result_t<Call, const Wait&> in_turn(Label label, Call call) {
    require_running(label.what);
    const std::lock_guard lock(turn());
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

Device device_for(const MpiOptions& options) {
  if (!options.device) return Device::host();
#if GRADSYNC_HAS_CUDA
  cuda::require_device("make_mpi_group", *options.device);
  return Device::cuda(*options.device);
#else
  reject("make_mpi_group: a device was given, but this gradsync was built without CUDA");
#endif
}

}  // namespace

ProcessGroup make_group(MPI_Comm communicator, const MpiOptions& options, const Tuning& tuning) {
  const Place place = place_in(communicator, "make_mpi_group");
  require_thread_multiple("make_mpi_group");
  Context context = Context::make(place.rank, place.size, device_for(options), options.timeout, options.diagnostics);
  context.monitor = context.or_fail([&] {
    rendezvous(communicator, context.wait({"start-up"}));
    return std::make_shared<Monitor>(context, make_side_channel(communicator, context.wait({"start-up"})));
  });
  const auto make_transport = [&] {
    return Transport::split(communicator, 0, 0, tuning.host_id, context.wait({"start-up"}));
  };
  return Access::group(MpiBackend::start(context, make_transport, std::make_shared<SharedAllocations>(), tuning));
}

}  // namespace detail::mpi

ProcessGroup make_mpi_group(MPI_Comm communicator, const MpiOptions& options) {
  const char* host_id = std::getenv("GRADSYNC_HOST_ID");
  return detail::mpi::make_group(communicator, options, {.host_id = host_id == nullptr ? "" : host_id});
}

}  // namespace gradsync
