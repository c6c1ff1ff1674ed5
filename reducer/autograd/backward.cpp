#include "reducer/autograd/backward.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "comm/base/buffer.hpp"
#include "comm/device/host/reduce.hpp"
#include "reducer/autograd/pass.hpp"

namespace gradsync::detail::remote {
namespace {

/// Rethrows the current exception as a `CallError` that names this worker, unless it is a `CallError` already.
[[noreturn]] void rethrow_as_call_error(const Core& core) {
  try {
    throw;
  } catch (const rpc::CallError&) {
    throw;
  } catch (...) {
    const Fault fault = Fault::caught(core.rank());
    throw rpc::CallError(fmt::format("backward failed on {}: {}", core.name(core.rank()), fault.text), core.rank());
  }
}

std::vector<SendRef> explore_from_sends(Contexts& contexts, const PassRequest& request) {
  const std::shared_ptr<ContextState> state = contexts.require(request.context);
  std::vector<Edge> sends;
  sends.reserve(request.send_ids.size());
  for (const std::uint64_t send_id : request.send_ids) sends.push_back(state->send(send_id));
  return state->add_pass(request.pass, std::make_shared<Pass>(contexts.core(), state, request))->explore(sends);
}

/// Returns the request's context and pass. Either is null if it has ended on this worker.
std::pair<std::shared_ptr<ContextState>, std::shared_ptr<Pass>> find_pass(const Contexts& contexts,
                                                                          const PassRequest& request) {
  const std::shared_ptr<ContextState> state = contexts.find(request.context);
  return {state, state ? state->pass(request.pass) : nullptr};
}

Message on_explore(Contexts& contexts, const PassRequest& request, Message& /*message*/) {
  return {to_bytes(explore_from_sends(contexts, request))};
}

Message on_run(Contexts& contexts, const PassRequest& request, Message& /*message*/) {
  const auto [state, pass] = find_pass(contexts, request);
  if (!pass) throw std::runtime_error("its context has ended");
  const std::shared_ptr<ContextState> dropping(state.get(), [&](ContextState* held) { held->drop_pass(request.pass); });
  const std::shared_ptr<void> in_context = contexts.enter({request.context});
  const Clock::time_point deadline = contexts.core().client().deadline_for({});
  try {
    if (pass->run(deadline, deadline)) return {};
    const int rank = contexts.core().rank();
    throw rpc::CallTimeout(fmt::format("backward timed out on {}", contexts.core().name(rank)), rank);
  } catch (...) {
    state->mark_incomplete();
    throw;
  }
}

Message on_gradient(Contexts& contexts, const PassRequest& request, Message& message) {
  // If the pass has failed here, the gradient is dropped without an error, which would hide the real cause.
  if (const auto [state, pass] = find_pass(contexts, request); pass) {
    pass->deliver(state->send(request.send_ids.at(0)), request.term,
                  message.tensors.empty() ? std::nullopt : std::optional(message.tensors[0]));
  }
  return {};
}

Message on_get_activity(Contexts& contexts, const PassRequest& request, Message& /*message*/) {
  const auto [state, pass] = find_pass(contexts, request);
  return {to_bytes(pass ? pass->activity() : Activity())};
}

Message on_abort(Contexts& contexts, const PassRequest& request, Message& /*message*/) {
  if (const auto [state, pass] = find_pass(contexts, request); pass) {
    pass->abort("it has failed elsewhere");
    state->drop_pass(request.pass);
  }
  return {};
}

/// Returns a tensor holding 1, which is the gradient of a scalar loss with respect to itself.
Tensor ones_like(const Tensor& loss, DeviceContexts& devices) {
  const Buffer& scalar = loss.buffer;
  DeviceContext& device = devices.of(scalar.device);
  const std::shared_ptr<void> memory = device.host_buffer(size_of(scalar.dtype));
  double wide = 1;
  float narrow = 1;
  host::convert(scalar.dtype == DType::f64 ? Buffer{&wide, 1, DType::f64} : Buffer{&narrow, 1}, memory.get(),
                scalar.dtype);
  return device.unstage({1, scalar.dtype, scalar.device, loss.shape}, {memory.get(), size_of(scalar.dtype), memory});
}

void prepare_root(autograd::Root& root, const std::string& what, DeviceContexts& devices) {
  const Buffer& buffer = root.tensor.buffer;
  if (!root.tensor.edge.node) reject("{} has no edge, so nothing that needs a gradient led to it", what);
  if (!is_floating(buffer.dtype)) reject("{} has the type {}", what, name_of(buffer.dtype));
  if (!root.gradient) {
    if (buffer.count != 1) reject("{} has {} elements, so its gradient must be given", what, buffer.count);
    root.gradient = ones_like(root.tensor, devices);
  }
  check_gradient(what + "'s gradient", *root.gradient, devices);
  require_matching(buffer, root.gradient->buffer, *root.tensor.edge.node);
}

class Coordinator {
 public:
  Coordinator(Contexts& contexts, ContextId context, Clock::time_point deadline)
      : contexts_(contexts),
        core_(contexts.core()),
        state_(contexts.require(context)),
        request_{context, contexts.next_pass()},
        pass_(state_->add_pass(request_.pass, std::make_shared<Pass>(core_, state_, request_))),
        deadline_(deadline),
        margin_(std::min<Clock::duration>((deadline - began_) / 4, std::chrono::milliseconds(500))) {}
  ~Coordinator() { state_->drop_pass(request_.pass); }
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  void explore(const std::vector<Edge>& roots) {
    for (std::vector<SendRef> reached = pass_->explore(roots); !reached.empty();) {
      std::map<int, PassRequest> queries;
      for (const SendRef& send : std::exchange(reached, {})) {
        queries.emplace(send.worker, request_).first->second.send_ids.push_back(send.send_id);
      }
      const auto own = queries.extract(core_.rank());
      std::vector<std::shared_ptr<Call>> calls;
      for (const auto& [worker, query] : queries) {
        participants_.insert(worker);
        calls.push_back(core_.client().call({worker, kExplore, {to_bytes(query)}, deadline_}));
      }
      if (own) reached = explore_from_sends(contexts_, own.mapped());
      for (const auto& call : calls) {
        const auto further = from_bytes<std::vector<SendRef>>(core_.client().get(*call).bytes);
        reached.insert(reached.end(), further.begin(), further.end());
      }
    }
  }

  void run(std::vector<autograd::Root> roots) {
    // These calls get a later deadline than the pass, since the first of them to expire need not be the straggler's.
    const Clock::time_point later = deadline_ + std::chrono::seconds(1);
    running_ = true;
    Calls runs;
    for (const int worker : participants_)
      runs[worker] = pass_->start_call({worker, kRun, {to_bytes(request_)}, later});
    std::map<std::pair<const Node*, std::size_t>, std::size_t> terms;
    for (autograd::Root& root : roots) {
      const Edge& edge = root.tensor.edge;
      pass_->deliver(edge, terms[{edge.node.get(), edge.output}]++, std::move(root.gradient));
    }
    if (pass_->run(deadline_ - margin_, later)) return;
    // The pass is about to time out. Ask the unfinished workers what they are doing, so that the error can name one.
    Calls queries;
    for (const auto& [worker, run] : runs) {
      if (!run->done())
        queries[worker] = core_.client().call({worker, kGetActivity, {to_bytes(request_)}, Clock::now() + margin_});
    }
    if (!pass_->run(deadline_, later)) time_out(queries);
  }

  /// Aborts the pass on all workers and waits briefly, so that normally no node is running when `backward` throws.
  void abort() {
    if (running_) state_->mark_incomplete();
    for (const int worker : participants_)
      core_.client().call({worker, kAbort, {to_bytes(request_)}, core_.client().default_deadline()});
    pass_->drain(std::min(Clock::now() + kGrace, deadline_));
  }

 private:
  using Calls = std::map<int, std::shared_ptr<Call>>;

  [[noreturn]] void time_out(const Calls& queries) {
    int straggler = core_.rank();
    Activity worst = pass_->activity();
    for (const auto& [worker, query] : queries) {
      const Delivery& answer = core_.client().wait(*query);
      const Activity activity =
          answer.fault ? Activity{Activity::Kind::silent} : from_bytes<Activity>(answer.message.bytes);
      if (activity.kind > worst.kind) std::tie(straggler, worst) = std::tie(worker, activity);
    }
    // A worker that only waits for another is not to blame.
    if (worst.kind <= Activity::Kind::waiting) straggler = -1;
    throw rpc::CallTimeout(
        fmt::format("backward timed out after {:.3g} s: {}", std::chrono::duration<double>(deadline_ - began_).count(),
                    describe(straggler, worst)),
        straggler);
  }

  [[nodiscard]] std::string describe(int worker, const Activity& activity) const {
    switch (activity.kind) {
      case Activity::Kind::silent: return core_.name(worker) + " does not answer";
      case Activity::Kind::computing:
        return fmt::format("{} is in the backward of {:?}", core_.name(worker), activity.node);
      case Activity::Kind::sending:
        return core_.name(worker) + " has a gradient that has not arrived; its stream may still be busy";
      default: return "it is not known which worker is late";
    }
  }

  Contexts& contexts_;
  Core& core_;
  std::shared_ptr<ContextState> state_;
  PassRequest request_;
  std::shared_ptr<Pass> pass_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point deadline_;
  Clock::duration margin_;
  std::set<int> participants_;
  bool running_ = false;
};

}  // namespace

void register_autograd_handlers(Contexts& contexts) {
  Server& server = contexts.core().server();
  const auto serve = [&](const char* name, int queue, Message (*handler)(Contexts&, const PassRequest&, Message&)) {
    server.handle_internal(name, queue, [&contexts, handler](rpc::Request message) {
      try {
        return handler(contexts, from_bytes<PassRequest>(message.bytes), message);
      } catch (...) {
        rethrow_as_call_error(contexts.core());
      }
    });
  };
  serve(kExplore, HandlerThreads::kInternalQueue, on_explore);
  serve(kRun, HandlerThreads::kUnlimitedQueue, on_run);
  serve(kGradient, HandlerThreads::kInternalQueue, on_gradient);
  serve(kGetActivity, HandlerThreads::kInternalQueue, on_get_activity);
  serve(kAbort, HandlerThreads::kInternalQueue, on_abort);
  server.handle_internal(kRelease, HandlerThreads::kInternalQueue, [&contexts](const rpc::Request& request) {
    contexts.release_ended(from_bytes<OpenContexts>(request.bytes));
    return Message();
  });
}

void run_backward(Contexts& contexts, ContextId context, std::vector<autograd::Root> roots,
                  std::optional<Timeout> timeout) {
  Core& core = contexts.core();
  core.settings().require_own_process();
  const Clock::time_point deadline = core.client().deadline_for(timeout);
  if (roots.empty()) reject("backward: there are no roots");
  std::vector<Edge> edges;
  for (autograd::Root& root : roots) {
    prepare_root(root, fmt::format("backward: root {}", edges.size()), core.devices());
    edges.push_back(root.tensor.edge);
  }
  Coordinator coordinator(contexts, context, deadline);
  const std::shared_ptr<void> in_context = contexts.enter({context});
  try {
    coordinator.explore(edges);
    coordinator.run(std::move(roots));
  } catch (...) {
    coordinator.abort();
    rethrow_as_call_error(core);
  }
}

}  // namespace gradsync::detail::remote
