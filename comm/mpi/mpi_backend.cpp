#include <gradsync/mpi.hpp>

#include <cstdlib>

#include "comm/host/memory.hpp"
#include "comm/mpi/checks.hpp"
#include "comm/mpi/worker.hpp"
#if GRADSYNC_HAS_CUDA
#include "comm/cuda/runtime.hpp"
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
    const bool idle = worker_.quiesce();
    if (idle && context().failure->happened()) engine_->abandon();
    if (context().failure->memory_at_risk()) keep_forever(engine_);
  }

  [[nodiscard]] std::string_view name() const override { return "mpi"; }
  [[nodiscard]] bool always_deterministic() const override { return engine_->one_host(); }
  [[nodiscard]] bool reduces_host_memory() const override { return true; }

  void follow(Stream stream) override {
    if (DeviceBridge* bridge = engine_->bridge()) context().or_fail([&] { bridge->follow(stream); });
  }
  // The host takes part in every operation, so there is no ordering a stream but by waiting.
  void order(Ticket ticket, Stream /*stream*/) override { worker_.wait(ticket); }
  void synchronize(Ticket ticket) override { worker_.wait(ticket); }
  bool done(Ticket ticket) override { return worker_.done(ticket); }
  void quiesce() noexcept override { worker_.quiesce(); }

  void barrier(Stream stream) override {
    follow(stream);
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
    auto transport = in_turn({"split"}, [&](const Wait& wait) { return engine_->split(color, key, wait); });
    if (!transport) return nullptr;
    const Context part{transport->rank(), transport->size(), context().device, context().timeout};
    return start(part, std::move(transport), std::make_shared<SharedAllocations>(), tuning_);
  }

  std::shared_ptr<Backend> duplicate(const Arithmetic& /*arithmetic*/) override {
    auto transport = in_turn({"making a Reducer"}, [&](const Wait& wait) { return engine_->split(0, 0, wait); });
    return start(context(), std::move(transport), allocations_, tuning_);
  }

  static std::shared_ptr<Backend> start(const Context& context, std::unique_ptr<Transport> transport,
                                        std::shared_ptr<SharedAllocations> allocations, const Tuning& tuning) {
    return context.or_fail(
        [&] { return std::make_shared<MpiBackend>(context, std::move(transport), std::move(allocations), tuning); });
  }

 private:
  Ticket enqueue(const Operation& operation) override {
    const std::lock_guard lock(turn_);
    return worker_.submit(operation);
  }

  std::shared_ptr<void> obtain(std::size_t size_bytes, Memory memory) override {
    if (memory == Memory::control) return host::allocate(size_bytes);
    if (DeviceBridge* bridge = engine_->bridge()) return bridge->allocate(size_bytes);
    return in_turn({"allocate"}, [&](const Wait& wait) { return engine_->allocate(size_bytes, wait); });
  }

  /// Uses the engine on this thread, after the operations issued so far and before any others.
  template <class Call>
  std::invoke_result_t<Call, const Wait&> in_turn(Label label, Call call) {
    const std::lock_guard lock(turn_);
    worker_.quiesce();
    context().failure->refresh_and_check();
    return context().or_fail([&] { return call(context().wait(label)); });
  }

  Tuning tuning_;
  std::shared_ptr<SharedAllocations> allocations_;
  std::shared_ptr<Engine> engine_;
  std::mutex turn_;
  Worker worker_;
};

void require_thread_multiple() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level == MPI_THREAD_MULTIPLE) return;
  static constexpr std::array kNames{"MPI_THREAD_SINGLE", "MPI_THREAD_FUNNELED", "MPI_THREAD_SERIALIZED"};
  refuse(
      "make_mpi_group: MPI runs with {}, but the group's worker thread needs MPI_THREAD_MULTIPLE; ask for it with "
      "MPI_Init_thread",
      kNames.at(static_cast<std::size_t>(level)));
}

Device device_for(const MpiOptions& options) {
  if (!options.device) return Device::host();
#if GRADSYNC_HAS_CUDA
  cuda::require_device("make_mpi_group", *options.device);
  return Device::cuda(*options.device);
#else
  refuse("make_mpi_group: a device was given, but this gradsync was built without CUDA");
#endif
}

}  // namespace

ProcessGroup make_group(MPI_Comm communicator, const MpiOptions& options, const Tuning& tuning) {
  const Place place = place_in(communicator, "make_mpi_group");
  require_thread_multiple();
  const Context context{place.rank, place.size, device_for(options), checked_timeout(options.timeout)};
  auto transport =
      context.or_fail([&] { return Transport::split(communicator, 0, 0, tuning.host_id, context.wait({"start-up"})); });
  return Access::group(MpiBackend::start(context, std::move(transport), std::make_shared<SharedAllocations>(), tuning));
}

}  // namespace detail::mpi

ProcessGroup make_mpi_group(MPI_Comm communicator, const MpiOptions& options) {
  const char* host_id = std::getenv("GRADSYNC_HOST_ID");
  return detail::mpi::make_group(communicator, options, {.host_id = host_id == nullptr ? "" : host_id});
}

}  // namespace gradsync
