#include "comm/nccl/nccl_backend.hpp"

#include <unistd.h>

#include <array>
#include <cstdlib>

#include "comm/device_checks.hpp"
#include "comm/diagnosis/comparison.hpp"
#include "comm/diagnosis/monitor.hpp"
#include "comm/hash.hpp"
#include "comm/host_exchange.hpp"
#include "comm/nccl/graphs.hpp"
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

/// A number that differs between what NCCL takes for different hosts.
std::int64_t host_number() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const char* posed = std::getenv("NCCL_HOSTID");
  return static_cast<std::int64_t>(hash_text(posed != nullptr ? posed : name.data()));
}

constexpr std::size_t kSpareBytes = std::size_t{4} << 20;

class NcclBackend final : public Backend {
 public:
  NcclBackend(const Context& context, std::shared_ptr<Communicator> communicator, const Tuning& tuning)
      : Backend(context),
        tuning_(tuning),
        communicator_(std::move(communicator)),
        spare_(cuda::allocate_zeroed(kSpareBytes, context)),
        launcher_(context, *communicator_, tuning, false),
        watchdog_(context, communicator_, launcher_.stream()) {}

  ~NcclBackend() override {
    leave();
    watchdog_.stop();
    // NCCL would wait for ever for a graph to go.
    if (!in_live_graph_) shut_down();
    if (context().failure->memory_at_risk()) {
      keep_forever(spare_);
      keep_forever(communicator_);
      keep_forever(graphs_);
      launcher_.keep_memory_forever();
    }
  }

  /// Agrees on how to average and whether to check. Being the first collective, it also makes NCCL connect.
  void introduce() {
    exchange_ = std::make_unique<HostExchange>(*this, 4, DType::i64);
    agreed_ = exchange_->values<std::int64_t>();
    agreed_[0] = switch_may_sum(context()) ? 0 : 1;
    agreed_[1] = context().diagnostics.check_operations ? 1 : 0;
    agreed_[2] = host_number();
    agreed_[3] = ~agreed_[2];
    synchronize(exchange_->reduce({"start-up"}));
    sums_only_ = agreed_[0] == 0;
    one_host_ = agreed_[2] == ~agreed_[3];
    checks_operations_ = agreed_[1] != 0;
    int version = 0;
    ncclGetVersion(&version);
    context().log.info("NCCL {} group of {} ranks, on {}", version, context().size, describe(context().device));
  }

  [[nodiscard]] std::string_view name() const override { return "nccl"; }
  [[nodiscard]] bool always_deterministic() const override { return false; }
  [[nodiscard]] bool reduces_host_memory() const override { return false; }

  void follow(Stream stream, bool captured) override {
    on_device([&] {
      const std::lock_guard lock(turn_);
      if (captured) return graphs().follow(stream);
      followed_.record(stream);
      followed_.hold_back(launcher_.stream());
    });
  }
  void order(Ticket ticket, Stream stream) override {
    const bool captured = is_captured(context().device, stream);
    if (captured != (ticket == kCapturedTicket) && !done(ticket)) {
      refuse("wait: a stream that is being captured cannot wait for an operation from before the capture");
    }
    on_device([&] {
      if (ticket != kCapturedTicket) return watchdog_.hold_back(stream, ticket);
      const std::lock_guard lock(turn_);
      graphs().hold_back(stream);
    });
  }
  void synchronize(Ticket ticket) override {
    refuse_captured(ticket);
    on_device([&] { watchdog_.synchronize(ticket); });
  }
  bool done(Ticket ticket) override {
    refuse_captured(ticket);
    return on_device([&] { return watchdog_.done(ticket); });
  }
  void quiesce() noexcept override { watchdog_.quiesce(); }

  void check_graphs_gone() noexcept override {
    const std::lock_guard lock(turn_);
    // CUDA lets go of a destroyed graph on a thread of its own.
    if (!graphs_ || in_live_graph_ || poll_until(Clock::now() + kGrace, [&] { return !graphs_->any_alive(); })) return;
    in_live_graph_ = true;
    context().failure->mark_memory_at_risk();
    context().log.warn(
        "a CUDA graph still holds operations of a {} that is being destroyed, so its communicator and the "
        "group's memory are never released. Destroy the cudaGraphExec_t and the cudaGraph_t first",
        context().lane == 0 ? "group" : "Reducer");
  }

  // The allreduce follows the stream, so its end is also the end of the stream's earlier work. Once the host has seen
  // that end, the stream has nothing left to wait for.
  void barrier(Stream stream) override {
    follow(stream, false);
    const Ticket ticket = submit({.kind = Kind::barrier,
                                  .label = {"barrier"},
                                  .device = context().device,
                                  .outputs = {{spare_.get(), 1, DType::u8, context().device}}});
    synchronize(ticket);
  }

  void zero(std::span<const Segment> segments, DType dtype, Stream stream) override {
    on_device([&] { launcher_.kernels().zero(segments, dtype, stream); });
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
  void prepare(Kind kind, const Arithmetic& arithmetic) override {
    if (context().size == 1) return;
    const DType dtype = arithmetic.wire == DType::f32 ? DType::bf16 : DType::f32;
    for (const std::size_t size_bytes : {kSpareBytes >> 10, kSpareBytes >> 5, kSpareBytes}) {
      synchronize(submit({.kind = kind,
                          .label = {"making a Reducer"},
                          .device = context().device,
                          .dtype = dtype,
                          .outputs = {{spare_.get(), size_bytes / size_of(dtype), dtype, context().device}},
                          .arithmetic = arithmetic}));
    }
  }

  static std::shared_ptr<NcclBackend> start(const Context& context, std::shared_ptr<Communicator> communicator,
                                            const Tuning& tuning) {
    return context.or_fail([&] {
      const cuda::DeviceScope scope(context.device);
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

  [[nodiscard]] const char* why_not_captured() const override {
    return checks_operations_ ? "check_operations makes the host wait" : nullptr;
  }

  static void refuse_captured(Ticket ticket) {
    if (ticket != kCapturedTicket) return;
    refuse("this was captured in a CUDA graph, so only a stream of that capture can wait for it, and the host cannot");
  }

  /// Needs `turn_`.
  Graphs& graphs() {
    if (!graphs_) {
      const cuda::OutsideCapture outside;
      graphs_ = std::make_shared<Graphs>(context(), *communicator_, tuning_);
      watchdog_.watch(graphs_->pulse());
    }
    return *graphs_;
  }

  Ticket enqueue(const Operation& operation, const Label& label, const Signature& signature) override {
    const cuda::DeviceScope scope(context().device);
    if (operation.captured) {
      graphs().launch(operation, sums_only_, context().wait(label));
      context().recorder->advance(label, FlightRecorder::State::done);
      return kCapturedTicket;
    }
    if (checks_operations_ && is_collective(operation.kind)) {
      compare_across_ranks(
          signature, context().rank, context().wait(label), [&](const std::array<std::int64_t, 2>& values) {
            std::ranges::copy(values, agreed_.begin());
            // Without the record's number, so that the operation itself does not count as done.
            watchdog_.synchronize(launch(exchange_->operation(), {label.what, label.index, label.step}));
            return std::array{agreed_[0], agreed_[1]};
          });
    }
    return launch(operation, label);
  }

  Ticket launch(const Operation& operation, const Label& label) {
    try {
      watchdog_.begin_operation();
      launcher_.launch(operation, sums_only_, context().wait(label));
      return watchdog_.end_operation(label, operation.timing);
    } catch (...) {
      // A host function may be on the stream already.
      if (operation.timing) keep_forever(operation.timing);
      throw;
    }
  }

  std::shared_ptr<void> obtain(std::size_t size_bytes, Memory memory) override {
    const cuda::DeviceScope scope(context().device);
    if (memory == Memory::control) return cuda::allocate_pinned(size_bytes, context().device, context().timeout);
    auto window = memory == Memory::arena
                      ? in_turn({"making a Reducer"},
                                [&](const Label&) { return communicator_->allocate_window(size_bytes, context()); })
                      : nullptr;
    if (!window) return cuda::allocate_zeroed(size_bytes, context());
    cuda::zero_now(window.get(), size_bytes, context());
    sums_only_ = sums_only_ || one_host_;
    return window;
  }

  /// Runs a blocking collective after the operations issued so far and before any others.
  template <class Call>
  std::invoke_result_t<Call, const Label&> in_turn(Label label, Call call) {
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
  std::span<std::int64_t> agreed_;
  bool checks_operations_ = false;
  bool one_host_ = false;
  /// Whether NVLS or the symmetric kernels might do the sums.
  bool sums_only_ = false;
  bool in_live_graph_ = false;
  cuda::Event followed_;
  Launcher launcher_;
  /// Null until something is captured.
  std::shared_ptr<Graphs> graphs_;
  Watchdog watchdog_;
};

}  // namespace

Context make_context(std::string_view call, int rank, int size, const NcclOptions& options) {
  if (rank < 0 || rank >= size) refuse("{}: there is no rank {} in a group of {}", call, rank, size);
  const int most = options.max_ctas == 0 ? kMostCtas : options.max_ctas;
  if (options.min_ctas < 0 || options.min_ctas > most || most > kMostCtas) {
    refuse("{}: min_ctas is {} and max_ctas is {}, but they must be in that order and from 0 to {}", call,
           options.min_ctas, options.max_ctas, kMostCtas);
  }
  if (options.max_kernel_blocks < 0) refuse("{}: max_kernel_blocks is {}", call, options.max_kernel_blocks);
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
