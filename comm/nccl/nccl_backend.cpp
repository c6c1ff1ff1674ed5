#include "comm/nccl/nccl_backend.hpp"

#include <cstdlib>

#include "comm/cuda/kernel_calls.hpp"
#include "comm/diagnosis/comparison.hpp"
#include "comm/diagnosis/monitor.hpp"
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
    leave();
    watchdog_.stop();
    shut_down();
    if (context().failure->memory_at_risk()) {
      keep_forever(spare_);
      keep_forever(launcher_.scratch());
    }
  }

  /// Agrees on how to average and whether to check. Being the first collective, it also makes NCCL connect.
  void introduce() {
    exchange_ = std::make_unique<HostExchange>(*this, 2, DType::i64);
    pair_ = exchange_->values<std::int64_t>();
    pair_[0] = switch_may_sum(context()) ? 0 : 1;
    pair_[1] = context().diagnostics.check_operations ? 1 : 0;
    synchronize(exchange_->reduce({"start-up"}));
    launcher_.set_switch_may_sum(pair_[0] == 0);
    checks_operations_ = pair_[1] != 0;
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

  // The allreduce follows the stream, so its end is also the end of the stream's earlier work. Once the host has seen
  // that end, the stream has nothing left to wait for.
  void barrier(Stream stream) override {
    follow(stream);
    const Ticket ticket = submit({.kind = Kind::barrier,
                                  .label = {"barrier"},
                                  .device = context().device,
                                  .outputs = {{spare_.get(), 1, DType::u8, context().device}}});
    synchronize(ticket);
  }

  void zero(std::span<const Segment> segments, DType dtype, Stream stream) override {
    on_device([&] { cuda::copy_segments(segments, dtype, stream); });
  }

  std::shared_ptr<Backend> split(int color, int key) override {
    std::unique_ptr<SideChannel> channel;
    auto part = in_turn({"split"}, [&](const Label& label) {
      auto made = Communicator::split(communicator_, color, key, context(), label);
      channel = context().monitor->split_channel(color, made ? made->rank() : 0, made ? made->size() : 0,
                                                 context().wait(label));
      return made;
    });
    if (!part) return nullptr;
    Context own = context().for_part(part->rank(), part->size());
    own.monitor = std::make_shared<Monitor>(own, std::move(channel));
    return start(own, std::move(part), tuning_);
  }

  std::shared_ptr<Backend> duplicate() override {
    auto twin = in_turn({"making a Reducer"}, [&](const Label& label) {
      return Communicator::split(communicator_, 0, context().rank, context(), label);
    });
    return start(context().for_new_lane(), std::move(twin), tuning_);
  }

  // NCCL connects for an algorithm when it first picks it, holding up the host until all ranks have come. That should
  // not happen in a hook, so a small, a middling and a large reduction go first.
  void prepare(const Arithmetic& arithmetic) override {
    if (context().size == 1) return;
    for (const std::size_t size_bytes : {kSpareBytes >> 10, kSpareBytes >> 5, kSpareBytes}) {
      synchronize(submit({.kind = Kind::allreduce,
                          .label = {"making a Reducer"},
                          .device = context().device,
                          .dtype = DType::f32,
                          .outputs = {{spare_.get(), size_bytes / sizeof(float), DType::f32, context().device}},
                          .arithmetic = arithmetic}));
    }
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
  template <class Call>
  std::invoke_result_t<Call> on_device(Call call) {
    return context().or_fail([&] {
      const cuda::DeviceScope scope(context().device);
      return call();
    });
  }

  Ticket enqueue(const Operation& operation, const Label& label, const Signature& signature) override {
    const cuda::DeviceScope scope(context().device);
    if (checks_operations_ && is_collective(operation.kind)) {
      compare_across_ranks(
          signature, context().rank, context().wait(label), [&](const std::array<std::int64_t, 2>& values) {
            std::ranges::copy(values, pair_.begin());
            // Without the record's number, so that the operation itself does not count as done.
            watchdog_.synchronize(launch(exchange_->operation(), {label.what, label.index, label.step}));
            return std::array{pair_[0], pair_[1]};
          });
    }
    return launch(operation, label);
  }

  Ticket launch(const Operation& operation, const Label& label) {
    try {
      watchdog_.begin_operation();
      launcher_.launch(operation, context().wait(label));
      return watchdog_.end_operation(label, operation.timing);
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

  /// Runs a blocking collective after the operations issued so far and before any others.
  template <class Call>
  std::shared_ptr<Communicator> in_turn(Label label, Call call) {
    const std::lock_guard lock(turn_);
    watchdog_.quiesce();
    const FlightRecorder::Scope scope(*context().recorder, context().lane, label);
    return context().or_fail([&] { return call(scope.label()); });
  }

  void shut_down() const noexcept {
    // Its own `Failure`, because trouble here is no reason to fail a group that shares ours and is still at work.
    Context own = context();
    own.failure = std::make_shared<Failure>();
    own.monitor = nullptr;
    // The rest of the time is for aborting.
    own.timeout = (own.timeout + Timeout(1)) / 2;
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
    if (!run_until(Clock::now() + (healthy ? context().timeout : kGrace), close)) {
      own.log.warn("NCCL did not shut down in time and was left behind; all ranks should release a group together");
    }
  }

  Tuning tuning_;
  std::shared_ptr<Communicator> communicator_;
  // Freeing waits for the whole device, so what start-up used is kept until shutdown.
  /// Zeros, for barriers and for connecting.
  std::shared_ptr<void> spare_;
  std::unique_ptr<HostExchange> exchange_;
  /// Its values.
  std::span<std::int64_t> pair_;
  bool checks_operations_ = false;
  cuda::OwnedStream stream_;
  cuda::Event followed_;
  Launcher launcher_;
  Watchdog watchdog_;
};

}  // namespace

Context make_context(std::string_view call, int rank, int size, const NcclOptions& options) {
  if (rank < 0 || rank >= size) refuse("{}: there is no rank {} in a group of {}", call, rank, size);
  cuda::require_device(call, options.device);
  return Context::make(rank, size, Device::cuda(options.device), options.timeout, options.diagnostics);
}

ProcessGroup start_group(Context context, std::unique_ptr<SideChannel> channel,
                         const std::function<std::shared_ptr<Communicator>(const Context&)>& connect,
                         const Tuning& tuning) {
  context.monitor = std::make_shared<Monitor>(context, std::move(channel));
  std::shared_ptr<Communicator> communicator;
  {
    const FlightRecorder::Scope scope(*context.recorder, context.lane, {"start-up"});
    communicator = context.or_fail([&] { return connect(context); });
  }
  return Access::group(NcclBackend::start(context, std::move(communicator), tuning));
}

}  // namespace gradsync::detail::nccl
