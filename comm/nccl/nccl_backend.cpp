#include "comm/nccl/nccl_backend.hpp"

#include <cstdlib>

#include "comm/cuda/kernel_calls.hpp"
#include "comm/host_exchange.hpp"
#include "comm/nccl/watchdog.hpp"
#include "comm/refuse.hpp"

namespace gradsync::detail::nccl {
namespace {

/// Whether this rank's device and settings allow NVLS, which needs Hopper or later and pays only beyond two ranks.
bool switch_may_sum(const Context& context) {
  const char* enabled = std::getenv("NCCL_NVLS_ENABLE");
  int major = 0;
  cuda::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, context.device.index()),
              "cudaDeviceGetAttribute");
  return context.size > 2 && major >= 9 && (enabled == nullptr || std::string_view(enabled) != "0");
}

constexpr std::size_t kSpareBytes = std::size_t{4} << 20;

class NcclBackend final : public Backend {
 public:
  NcclBackend(const Context& context, std::shared_ptr<Communicator> communicator, const Tuning& tuning)
      : Backend(context),
        tuning_(tuning),
        communicator_(std::move(communicator)),
        spare_(cuda::allocate_zeroed(kSpareBytes, context)),
        launcher_(context, *communicator_, stream_.view(), tuning),
        watchdog_(context, communicator_, stream_.view()) {}

  ~NcclBackend() override {
    watchdog_.quiesce();
    watchdog_.stop();
    shut_down();
    if (context().failure->memory_at_risk()) {
      keep_forever(spare_);
      keep_forever(launcher_.scratch());
    }
  }

  /// Agrees on how to average. Being the first collective, it also makes NCCL connect.
  void introduce() {
    HostExchange& exchange = introduction_.emplace(*this, 1, DType::u8);
    exchange.values<std::uint8_t>()[0] = switch_may_sum(context()) ? 0 : 1;
    exchange.reduce_max({"start-up"});
    launcher_.set_switch_may_sum(exchange.values<std::uint8_t>()[0] == 0);
    int version = 0;
    ncclGetVersion(&version);
    context().log.info("NCCL {} group of {} ranks, on {}", version, context().size, describe(context().device));
  }

  [[nodiscard]] std::string_view name() const override { return "nccl"; }
  [[nodiscard]] bool always_deterministic() const override { return false; }
  [[nodiscard]] bool reduces_host_memory() const override { return false; }

  void follow(Stream stream) override {
    on_device([&] {
      const std::lock_guard lock(turn_);
      followed_.record(stream);
      followed_.hold_back(stream_.view());
    });
  }
  void order(Ticket ticket, Stream stream) override {
    on_device([&] { watchdog_.hold_back(stream, ticket); });
  }
  void synchronize(Ticket ticket) override {
    on_device([&] { watchdog_.synchronize(ticket); });
  }
  bool done(Ticket ticket) override {
    return on_device([&] { return watchdog_.done(ticket); });
  }
  void quiesce() noexcept override { watchdog_.quiesce(); }

  // The allreduce follows the stream, so its end is also the end of the stream's earlier work.
  void barrier(Stream stream) override {
    follow(stream);
    const Ticket ticket = submit({.kind = Kind::barrier,
                                  .label = {"barrier"},
                                  .device = context().device,
                                  .outputs = {{spare_.get(), 1, DType::u8, context().device}}});
    order(ticket, stream);
    synchronize(ticket);
  }

  void zero(std::span<const Segment> segments, DType dtype, Stream stream) override {
    on_device([&] { cuda::copy_segments(segments, dtype, stream); });
  }

  std::shared_ptr<Backend> split(int color, int key) override {
    auto part = split_communicator(color, key, {"split"});
    if (!part) return nullptr;
    const Context own{part->rank(), part->size(), context().device, context().timeout};
    return start(own, std::move(part), tuning_);
  }

  std::shared_ptr<Backend> duplicate(const Arithmetic& arithmetic) override {
    constexpr Label kLabel{"making a Reducer"};
    auto twin = start(context(), split_communicator(0, context().rank, kLabel), tuning_);
    if (context().size > 1) twin->connect(arithmetic, kLabel);
    return twin;
  }

  static std::shared_ptr<NcclBackend> start(const Context& context, std::shared_ptr<Communicator> communicator,
                                            const Tuning& tuning) {
    return context.or_fail([&] {
      const cuda::DeviceScope scope(context.device);
      cuda::check(kernels::load_kernels(), "loading the kernels");
      auto backend = std::make_shared<NcclBackend>(context, std::move(communicator), tuning);
      backend->introduce();
      return backend;
    });
  }

 private:
  /// NCCL connects for an algorithm when it first picks it, holding up the host until all ranks have come. That should
  /// not happen in a hook, so a small, a middling and a large reduction go first.
  void connect(const Arithmetic& arithmetic, Label label) {
    for (const std::size_t size_bytes : {kSpareBytes >> 10, kSpareBytes >> 5, kSpareBytes}) {
      synchronize(submit({.kind = Kind::allreduce,
                          .label = label,
                          .device = context().device,
                          .dtype = DType::f32,
                          .outputs = {{spare_.get(), size_bytes / sizeof(float), DType::f32, context().device}},
                          .arithmetic = arithmetic}));
    }
  }

  template <class Call>
  std::invoke_result_t<Call> on_device(Call call) {
    return context().or_fail([&] {
      const cuda::DeviceScope scope(context().device);
      return call();
    });
  }

  Ticket enqueue(const Operation& operation) override {
    const cuda::DeviceScope scope(context().device);
    const std::lock_guard lock(turn_);
    try {
      launcher_.launch(operation);
      return watchdog_.watch(operation);
    } catch (...) {
      // A host function may be on the stream already.
      if (operation.timing) keep_forever(operation.timing);
      throw;
    }
  }

  std::shared_ptr<void> obtain(std::size_t size_bytes, Memory memory) override {
    if (memory == Memory::group) return cuda::allocate_zeroed(size_bytes, context());
    const cuda::DeviceScope scope(context().device);
    return cuda::allocate_pinned(size_bytes, context().device, context().timeout);
  }

  std::shared_ptr<Communicator> split_communicator(int color, int key, Label label) {
    const std::lock_guard lock(turn_);
    watchdog_.quiesce();
    return Communicator::split(communicator_, color, key, context(), label);
  }

  void shut_down() const noexcept {
    // Its own `Failure`, because trouble here is no reason to fail a group that shares ours and is still at work.
    Context own = context();
    own.failure = std::make_shared<Failure>();
    const bool healthy = !context().failure->happened();
    const auto close = [own, healthy, communicator = communicator_] {
      cudaSetDevice(own.device.index());
      try {
        if (healthy) communicator->shut_down(own.wait({"shutdown"}));
      } catch (const std::exception& error) {
        own.log.warn("aborting NCCL: {}", error.what());
      }
      communicator->abort();
    };
    if (!run_until(Clock::now() + (healthy ? own.timeout : Timeout()) + kGrace, close)) {
      own.log.warn("NCCL did not shut down in time and was left behind; all ranks should release a group together");
    }
  }

  Tuning tuning_;
  std::shared_ptr<Communicator> communicator_;
  // Freeing waits for the whole device, so what start-up used is kept until shutdown.
  /// Zeros, for barriers and for connecting.
  std::shared_ptr<void> spare_;
  std::optional<HostExchange> introduction_;
  cuda::OwnedStream stream_;
  /// Held while putting anything on the stream.
  std::mutex turn_;
  cuda::Event followed_;
  Launcher launcher_;
  Watchdog watchdog_;
};

}  // namespace

Context make_context(std::string_view call, int rank, int size, const NcclOptions& options) {
  if (rank < 0 || rank >= size) refuse("{}: there is no rank {} in a group of {}", call, rank, size);
  cuda::require_device(call, options.device);
  return {rank, size, Device::cuda(options.device), checked_timeout(options.timeout)};
}

std::shared_ptr<Backend> make_backend(const Context& context, std::shared_ptr<Communicator> communicator,
                                      const Tuning& tuning) {
  return NcclBackend::start(context, std::move(communicator), tuning);
}

}  // namespace gradsync::detail::nccl
