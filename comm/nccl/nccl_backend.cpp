#include "comm/nccl/nccl_backend.hpp"

#include <unistd.h>

#include <array>
#include <cstdlib>

#include "comm/base/hash.hpp"
#include "comm/base/reject.hpp"
#include "comm/device/device_checks.hpp"
#include "comm/group/host_exchange.hpp"
#include "comm/health/monitor.hpp"
#include "comm/nccl/launch_queue.hpp"

namespace gradsync::detail::nccl {
namespace {

/// Whether this rank's device and settings allow NVLS, which pays only beyond two ranks.
bool may_use_nvls(const Context& context) {
  const char* enabled = std::getenv("NCCL_NVLS_ENABLE");
  return context.size > 2 && (enabled == nullptr || std::string_view(enabled) != "0") &&
         cuda::supports_multicast(context.device);
}

/// Hashes this host's identity, honouring NCCL_HOSTID as NCCL does.
std::int64_t host_hash() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const char* host_id = std::getenv("NCCL_HOSTID");
  return static_cast<std::int64_t>(hash_text(host_id != nullptr ? host_id : name.data()));
}

/// The inputs and outputs of a collective on the caller's buffers. What works in place has only outputs.
auto buffers_of_collective(const Operation& operation) {
  using Lists = std::array<std::span<const Buffer>, 2>;
  return std::visit(Overloaded{[](const op::Allreduce& op) { return Lists{{{}, op.buffers}}; },
                               [](const op::ReduceScatter& op) {
                                 // A `reduce` works in place, and only its root has outputs.
                                 return op.partition.rule == Partition::Rule::whole ? Lists{{{}, op.buffers}}
                                                                                    : Lists{op.buffers, op.outputs};
                               },
                               [](const op::AllgatherShards& op) { return Lists{{{}, op.buffers}}; },
                               [](const op::Allgather& op) { return Lists{op.inputs, op.outputs}; },
                               [](const op::Alltoall& op) { return Lists{op.inputs, op.outputs}; },
                               [](const op::Broadcast& op) { return Lists{{{}, op.buffers}}; },
                               [](const op::Send&) { return Lists(); }, [](const op::Recv&) { return Lists(); },
                               [](const op::Exchange&) { return Lists(); }, [](const op::Barrier&) { return Lists(); },
                               [](const op::Norm&) { return Lists(); }, [](const op::StepToken&) { return Lists(); },
                               [](const op::Compute&) { return Lists(); }},
                    operation.body);
}

Capabilities nccl_capabilities(int ranks) {
  return {.name = "nccl",
          .summation = summation_on(static_cast<std::size_t>(ranks)),
          .shares_order = ranks > 1,
          .needs_step_token = ranks > 1};
}

/// The backend of a group or of one of its Reducers. All of them share one `LaunchQueue`.
class NcclBackend final : public Backend {
 public:
  NcclBackend(const Context& context, std::shared_ptr<LaunchQueue> queue, std::shared_ptr<Order> order)
      : Backend(context, nccl_capabilities(context.size), queue->launcher().kernels(), std::move(order)),
        queue_(std::move(queue)) {}

  ~NcclBackend() override {
    leave();
    if (context().failure->memory_at_risk()) {
      keep_forever(graphs_);
    } else if (window_ != nullptr) {
      close_window();
    }
  }

  /// Collective.
  static std::shared_ptr<NcclBackend> start(const Context& context, std::shared_ptr<Communicator> communicator,
                                            const Tuning& tuning) {
    return context.or_fail([&] {
      const cuda::DeviceScope scope(context.device);
      auto queue = std::make_shared<LaunchQueue>(context, std::move(communicator), tuning);
      auto backend = std::make_shared<NcclBackend>(context, std::move(queue), std::make_shared<Order>());
      backend->agree_on_settings();
      return backend;
    });
  }

  void wait_stream(Stream stream, bool captured) override {
    on_device([&] {
      const std::lock_guard lock(order()->mutex);
      captured ? graphs().wait_stream(stream) : queue_->launcher().wait_stream(stream);
    });
  }
  Ticket submit(const Operation& operation) override {
    const auto enqueue = [&](const Signature& signature, const Label& label) {
      const cuda::DeviceScope scope(context().device);
      return queue_->launch(operation, signature, from_user(operation), operation.captured ? &graphs() : nullptr,
                            context().comm_id, label);
    };
    return record_and_enqueue(operation, [&] { return sign(operation); }, enqueue);
  }

  void make_stream_wait(Ticket ticket, Stream stream) override {
    const bool captured = is_captured(context().device, stream);
    if (captured != (ticket == kCapturedTicket) && !done(ticket)) {
      reject("wait: a stream that is being captured cannot wait for an operation from before the capture");
    }
    on_device([&] {
      if (ticket != kCapturedTicket) return queue_->make_stream_wait(stream, ticket);
      const std::lock_guard lock(order()->mutex);
      graphs().make_stream_wait(stream);
    });
  }
  void synchronize(Ticket ticket) override {
    reject_captured(ticket);
    on_device([&] { queue_->synchronize(ticket); });
  }
  bool done(Ticket ticket) override {
    reject_captured(ticket);
    return on_device([&] { return queue_->done(ticket); });
  }
  void quiesce(Releasing releasing) noexcept override {
    queue_->quiesce();
    if (releasing == Releasing::yes) check_graphs_gone();
  }

  std::shared_ptr<void> allocate(std::size_t size_bytes, Memory memory) override {
    return own_memory(size_bytes, [&](std::size_t size) { return obtain(size, memory); });
  }

  std::shared_ptr<Backend> split(int color, int key) override {
    std::unique_ptr<SideChannel> channel;
    auto part = when_idle({"split"}, [&](const Label& label) {
      auto made = queue_->communicator().split(color, key, context(), label);
      channel = context().monitor->split_channel(color, made ? made->rank() : 0, made ? made->size() : 0,
                                                 context().wait(label));
      return made;
    });
    if (!part) return nullptr;
    Context own = context().for_split(part->rank(), part->size());
    own.monitor = std::make_shared<Monitor>(own, std::move(channel), context().monitor.get());
    return start(own, std::move(part), queue_->tuning());
  }

  // The barrier is recorded under the group's communicator id, so a rank that issues something else here is named.
  std::shared_ptr<Backend> duplicate(Label label) override {
    synchronize(submit({label, context().device, op::Barrier()}));
    const std::lock_guard lock(order()->mutex);
    queue_->quiesce();
    context().failure->check();
    // The segment tables of destroyed Reducers would otherwise fill the kernels' cache.
    queue_->launcher().forget_tables();
    return std::make_shared<NcclBackend>(context().for_new_communicator(), queue_, order());
  }

  // NCCL connects for an algorithm when it first picks it, and holds up the host until all ranks have come.
  void warm_up(const std::function<std::vector<const Operation*>()>& list, Label label) override {
    if (context().size == 1) return;
    const std::vector<const Operation*> operations = list();
    const auto sends_to_peers = [](const Operation* operation) {
      const op::Reduction* reduction = operation->reduction();
      return operation->is<op::Exchange>() || (reduction != nullptr && reduction->arithmetic.deterministic);
    };
    if (!peer_probe_ && std::ranges::any_of(operations, sends_to_peers)) connect_to_peers(label);
    const std::lock_guard lock(order()->mutex);
    const FlightRecorder::Scope scope(*context().recorder, context().comm_id, label);
    on_device(
        [&] { queue_->launcher().warm_up(operations, queue_->agreement.avoid_avg, context().wait(scope.label())); });
  }

 private:
  void check_graphs_gone() noexcept {
    std::unique_lock lock(order()->mutex);
    const auto graphs = graphs_;
    lock.unlock();
    // CUDA releases a destroyed graph asynchronously, so this polls for a short while.
    if (!graphs || in_live_graph_ || poll_until(Clock::now() + kGrace, [&] { return !graphs->any_alive(); })) return;
    in_live_graph_ = true;
    queue_->note_live_graph();
    context().failure->mark_memory_at_risk();
    context().log.warn(
        "a CUDA graph still holds operations of a {} that is being destroyed, so the group's communicator and "
        "memory are never released. Destroy the cudaGraphExec_t and the cudaGraph_t first",
        context().comm_id == 0 ? "group" : "Reducer");
  }

  /// Collective. Fills in `LaunchQueue::agreement`. As the first collective, it also makes NCCL connect.
  void agree_on_settings() {
    const bool compares =
        queue_->communicator().settings().compare_collectives || context().diagnostics.check_operations;
    exchange_ = std::make_unique<HostExchange>(*this, 5, DType::i64);
    const auto largest = exchange_->values<std::int64_t>();
    largest[0] = may_use_nvls(context()) ? 0 : 1;
    largest[1] = compares ? 1 : 0;
    largest[2] = host_hash();
    largest[3] = ~largest[2];
    largest[4] = context().monitor->has_channel() ? 0 : 1;
    synchronize(exchange_->reduce({"start-up"}));
    queue_->agreement = {.avoid_avg = largest[0] == 0,
                         .compares_collectives = largest[1] != 0,
                         .one_host = largest[2] == ~largest[3],
                         .lacks_side_channel = largest[4] != 0};
    context().log.info("NCCL {} group of {} ranks, on {}", loaded_version(), context().size,
                       describe(context().device));
  }

  /// A dry run cannot connect for sends and receives, so this really sends one byte to each rank.
  void connect_to_peers(Label label) {
    const auto ranks = static_cast<std::size_t>(context().size);
    peer_probe_ = allocate(2 * ranks, Memory::group);
    const Buffer both{peer_probe_.get(), 2 * ranks, DType::u8, context().device};
    synchronize(
        submit({label, context().device, op::Alltoall{{part_of(both, 0, ranks)}, {part_of(both, ranks, ranks)}}}));
  }

  template <class Body>
  std::invoke_result_t<Body> on_device(Body call) {
    return context().or_fail([&] {
      const cuda::DeviceScope scope(context().device);
      return call();
    });
  }

  /// Runs a blocking collective after the operations issued so far and before any others.
  template <class Body>
  std::invoke_result_t<Body, const Label&> when_idle(Label label, Body call) {
    const std::lock_guard lock(order()->mutex);
    queue_->quiesce();
    const FlightRecorder::Scope scope(*context().recorder, context().comm_id, label);
    return context().or_fail([&] { return call(scope.label()); });
  }

  static void reject_captured(Ticket ticket) {
    if (ticket != kCapturedTicket) return;
    reject("this was captured in a CUDA graph, so only a stream of that capture can wait for it, and the host cannot");
  }

  /// The caller must hold the order's mutex.
  Graphs& graphs() {
    if (!graphs_) graphs_ = queue_->make_graphs();
    return *graphs_;
  }

  /// Whether the operation is outside a step, so that neither `SetupCheck` nor the step's token covers it.
  [[nodiscard]] bool from_user(const Operation& operation) const {
    return context().comm_id == 0 || operation.from_user;
  }

  // NCCL picks the symmetric kernels by this rank's buffers alone, and they use this rank's offsets in every rank's
  // window. So where a buffer lies in a window is part of what all ranks must agree on.
  [[nodiscard]] Signature sign(const Operation& operation) const {
    Signature signature = operation.signature();
    if (!from_user(operation)) return signature;
    const auto self = static_cast<std::size_t>(context().rank);
    const auto add = [&](std::span<const Buffer> buffers, std::span<const Buffer> paired, bool are_inputs) {
      for (std::size_t i = 0; i < buffers.size(); ++i) {
        const auto place = queue_->communicator().find_in_window(buffers[i].data);
        if (!place || buffers[i].count == 0) continue;
        // In an in-place operation each rank's own block has a different offset, and NCCL expects that.
        const bool own_block = i < paired.size() && paired[i].count > buffers[i].count &&
                               buffers[i].data == part_of(paired[i], self * buffers[i].count, 0).data;
        if (!own_block && !signature.arena_offset) signature.arena_offset = place->offset;
        signature.digest =
            mix(signature.digest, are_inputs, i, place->window, own_block ? ~std::size_t{0} : place->offset);
      }
    };
    const auto [inputs, outputs] = buffers_of_collective(operation);
    add(inputs, outputs, true);
    add(outputs, inputs, false);
    return signature;
  }

  std::shared_ptr<void> obtain(std::size_t size_bytes, Memory memory) {
    const cuda::DeviceScope scope(context().device);
    if (memory == Memory::control || memory == Memory::mapped)
      return cuda::allocate_pinned(size_bytes, context().device, context().timeout);
    // Across hosts NCCL has no symmetric kernels, and its other kernels ignore an abort while they wait on a window.
    const bool window = memory == Memory::arena && queue_->communicator().settings().register_memory &&
                        context().size > 1 && queue_->agreement.one_host && has_usable_windows();
    return window ? open_window(size_bytes) : cuda::allocate_zeroed(size_bytes, context());
  }

  std::shared_ptr<void> open_window(std::size_t size_bytes) {
    return when_idle({"making a Reducer"}, [&](const Label& label) {
      Communicator& communicator = queue_->communicator();
      auto memory = communicator.open_window(size_bytes, context(), context().wait(label));
      if (communicator.find_in_window(memory.get())) {
        window_ = memory.get();
        // This is never reset, because ranks need not close their windows between the same two collectives.
        queue_->agreement.avoid_avg = true;
      }
      cuda::zero_now(memory.get(), size_bytes, context());
      return memory;
    });
  }

  /// Deregisters the arena's window, unless the group has failed, in which case the abort has done so.
  void close_window() noexcept {
    const std::lock_guard lock(order()->mutex);
    queue_->quiesce();
    if (context().failure->happened()) return;
    try {
      queue_->communicator().close_window(window_, context(), context().wait({"destroying a Reducer"}));
    } catch (...) {
      context().failure->record_current_exception(context().rank);
    }
  }

  std::shared_ptr<LaunchQueue> queue_;
  /// These two are kept until shutdown, because freeing device memory synchronises the device.
  std::unique_ptr<HostExchange> exchange_;
  std::shared_ptr<void> peer_probe_;
  /// The address of the arena if it is a symmetric window, and otherwise null.
  const void* window_ = nullptr;
  /// Null until something is captured.
  std::shared_ptr<Graphs> graphs_;
  bool in_live_graph_ = false;
};

}  // namespace

Context make_context(std::string_view call, int rank, int size, const NcclOptions& options) {
  if (rank < 0 || rank >= size) reject("{}: there is no rank {} in a group of {}", call, rank, size);
  const int most = options.max_ctas == 0 ? kMostCtas : options.max_ctas;
  if (options.min_ctas < 0 || options.min_ctas > most || most > kMostCtas) {
    reject("{}: min_ctas is {} and max_ctas is {}, but they must be in that order and from 0 to {}", call,
           options.min_ctas, options.max_ctas, kMostCtas);
  }
  if (options.max_kernel_blocks < 0) reject("{}: max_kernel_blocks is {}", call, options.max_kernel_blocks);
  require_supported_version(call);
  cuda::require_device(call, options.device);
  return Context::make(rank, size, Device::cuda(options.device), options.timeout, options.diagnostics);
}

ProcessGroup start_group(Context context, std::unique_ptr<SideChannel> channel,
                         const std::function<std::shared_ptr<Communicator>(const Context&)>& connect,
                         const Tuning& tuning) {
  context.monitor = std::make_shared<Monitor>(context, std::move(channel));
  std::shared_ptr<Communicator> communicator;
  {
    const FlightRecorder::Scope scope(*context.recorder, context.comm_id, {"start-up"});
    communicator = context.or_fail([&] { return connect(context); });
  }
  return Access::group(NcclBackend::start(context, std::move(communicator), tuning));
}

}  // namespace gradsync::detail::nccl
