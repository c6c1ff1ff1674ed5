#include "reducer/autograd/backward.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "comm/base/buffer.hpp"
#include "comm/device/host/reduce.hpp"
#include "reducer/autograd/pass.hpp"

namespace gradsync::detail::remote {
namespace {

/// Throws the exception that is being handled as a `CallError` that names this worker, unless it is one already.
[[noreturn]] void blame_self(const Core& core) {
  try {
    throw;
  } catch (const rpc::CallError&) {
    throw;
  } catch (...) {
    const Fault fault = Fault::caught(core.rank());
    throw rpc::CallError(fmt::format("backward failed on {}: {}", core.name(core.rank()), fault.text), core.rank());
  }
}

std::vector<Origin> explore_from_sends(Contexts& contexts, const About& about) {
  const std::shared_ptr<Record> record = contexts.require(about.context);
  std::vector<Edge> sends;
  sends.reserve(about.origins.size());
  for (const std::uint64_t origin : about.origins) sends.push_back(record->send(origin));
  return record->add_pass(about.pass, std::make_shared<Pass>(contexts.core(), record, about))->explore(sends);
}

/// Each is null once it has ended on this worker.
std::pair<std::shared_ptr<Record>, std::shared_ptr<Pass>> find_pass(const Contexts& contexts, const About& about) {
  const std::shared_ptr<Record> record = contexts.find(about.context);
  return {record, record ? record->pass(about.pass) : nullptr};
}

Message on_explore(Contexts& contexts, const About& about, Message& /*request*/) {
  return {to_bytes(explore_from_sends(contexts, about))};
}

Message on_run(Contexts& contexts, const About& about, Message& /*request*/) {
  const auto [record, pass] = find_pass(contexts, about);
  if (!pass) throw std::runtime_error("its context has ended");
  const std::shared_ptr<Record> dropping(record.get(), [&](Record* held) { held->drop_pass(about.pass); });
  const std::shared_ptr<void> in_context = contexts.enter({about.context});
  const Clock::time_point deadline = contexts.core().client().deadline_for({});
  try {
    if (pass->run(deadline, deadline)) return {};
    const int rank = contexts.core().rank();
    throw rpc::CallTimeout(fmt::format("backward timed out on {}", contexts.core().name(rank)), rank);
  } catch (...) {
    record->mark_incomplete();
    throw;
  }
}

Message on_gradient(Contexts& contexts, const About& about, Message& request) {
  // If the pass has failed here, the leader should hear why from this worker, and not an echo from the sender.
  if (const auto [record, pass] = find_pass(contexts, about); pass) {
    pass->deliver(record->send(about.origins.at(0)), about.term,
                  request.tensors.empty() ? std::nullopt : std::optional(request.tensors[0]));
  }
  return {};
}

Message on_ask(Contexts& contexts, const About& about, Message& /*request*/) {
  const auto [record, pass] = find_pass(contexts, about);
  return {to_bytes(pass ? pass->activity() : Activity())};
}

Message on_give_up(Contexts& contexts, const About& about, Message& /*request*/) {
  if (const auto [record, pass] = find_pass(contexts, about); pass) {
    pass->give_up("it has failed elsewhere");
    record->drop_pass(about.pass);
  }
  return {};
}

/// The gradient of a loss with respect to itself.
Tensor one_like(const Tensor& loss, DeviceContexts& devices) {
  const Buffer& like = loss.buffer;
  DeviceContext& device = devices.of(like.device);
  const std::shared_ptr<void> memory = device.host_buffer(size_of(like.dtype));
  double wide = 1;
  float narrow = 1;
  host::convert(like.dtype == DType::f64 ? Buffer{&wide, 1, DType::f64} : Buffer{&narrow, 1}, memory.get(), like.dtype);
  return device.unstage({1, like.dtype, like.device, loss.shape}, {memory.get(), size_of(like.dtype), memory});
}

void complete(autograd::Root& root, const std::string& what, DeviceContexts& devices) {
  const Buffer& buffer = root.tensor.buffer;
  if (!root.tensor.edge.node) reject("{} has no edge, so nothing that needs a gradient led to it", what);
  if (!is_floating(buffer.dtype)) reject("{} has the type {}", what, name_of(buffer.dtype));
  if (!root.gradient) {
    if (buffer.count != 1) reject("{} has {} elements, so its gradient must be given", what, buffer.count);
    root.gradient = one_like(root.tensor, devices);
  }
  admit_gradient(what + "'s gradient", *root.gradient, devices);
  require_like(buffer, root.gradient->buffer, *root.tensor.edge.node);
}

class Leader {
 public:
  Leader(Contexts& contexts, ContextId context, Clock::time_point deadline)
      : contexts_(contexts),
        core_(contexts.core()),
        record_(contexts.require(context)),
        about_{context, contexts.next_pass()},
        pass_(record_->add_pass(about_.pass, std::make_shared<Pass>(core_, record_, about_))),
        deadline_(deadline),
        margin_(std::min<Clock::duration>((deadline - began_) / 4, std::chrono::milliseconds(500))) {}
  ~Leader() { record_->drop_pass(about_.pass); }
  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;

  void explore(const std::vector<Edge>& roots) {
    for (std::vector<Origin> reached = pass_->explore(roots); !reached.empty();) {
      std::map<int, About> questions;
      for (const Origin& origin : std::exchange(reached, {})) {
        questions.emplace(origin.worker, about_).first->second.origins.push_back(origin.number);
      }
      const auto own = questions.extract(core_.rank());
      std::vector<std::shared_ptr<Call>> calls;
      for (const auto& [worker, question] : questions) {
        followers_.insert(worker);
        calls.push_back(core_.client().call({worker, kExplore, {to_bytes(question)}, deadline_}));
      }
      if (own) reached = explore_from_sends(contexts_, own.mapped());
      for (const auto& call : calls) {
        const auto further = from_bytes<std::vector<Origin>>(core_.client().get(*call).bytes);
        reached.insert(reached.end(), further.begin(), further.end());
      }
    }
  }

  void run(std::vector<autograd::Root> roots) {
    // The pass's own calls outlast it, since which of them expires first says nothing about who is late.
    const Clock::time_point later = deadline_ + std::chrono::seconds(1);
    running_ = true;
    Calls runs;
    for (const int worker : followers_) runs[worker] = pass_->await({worker, kRun, {to_bytes(about_)}, later});
    std::map<std::pair<const Node*, std::size_t>, std::size_t> terms;
    for (autograd::Root& root : roots) {
      const Edge& edge = root.tensor.edge;
      pass_->deliver(edge, terms[{edge.node.get(), edge.output}]++, std::move(root.gradient));
    }
    if (pass_->run(deadline_ - margin_, later)) return;
    // Asked a little early, so that the answers are in at the deadline.
    Calls questions;
    for (const auto& [worker, run] : runs) {
      if (!run->done())
        questions[worker] = core_.client().call({worker, kAsk, {to_bytes(about_)}, Clock::now() + margin_});
    }
    if (!pass_->run(deadline_, later)) time_out(questions);
  }

  /// So that, as far as can be helped, no node still runs when the caller hears of the failure.
  void give_up() {
    if (running_) record_->mark_incomplete();
    for (const int worker : followers_)
      core_.client().call({worker, kGiveUp, {to_bytes(about_)}, core_.client().default_deadline()});
    pass_->drain(std::min(Clock::now() + kGrace, deadline_));
  }

 private:
  using Calls = std::map<int, std::shared_ptr<Call>>;

  [[noreturn]] void time_out(const Calls& questions) {
    int late = core_.rank();
    Activity worst = pass_->activity();
    for (const auto& [worker, question] : questions) {
      const Delivery& answer = core_.client().wait(*question);
      const Activity activity =
          answer.fault ? Activity{Activity::Kind::silent} : from_bytes<Activity>(answer.message.bytes);
      if (activity.kind > worst.kind) std::tie(late, worst) = std::tie(worker, activity);
    }
    // A worker that only waits for another is not to blame.
    if (worst.kind <= Activity::Kind::waiting) late = -1;
    throw rpc::CallTimeout(
        fmt::format("backward timed out after {:.3g} s: {}", std::chrono::duration<double>(deadline_ - began_).count(),
                    describe(late, worst)),
        late);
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
  std::shared_ptr<Record> record_;
  About about_;
  std::shared_ptr<Pass> pass_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point deadline_;
  Clock::duration margin_;
  std::set<int> followers_;
  bool running_ = false;
};

}  // namespace

void serve_autograd(Contexts& contexts) {
  Server& server = contexts.core().server();
  const auto serve = [&](const char* name, int queue, Message (*handler)(Contexts&, const About&, Message&)) {
    server.handle_internal(name, queue, [&contexts, handler](rpc::Request request) {
      try {
        return handler(contexts, from_bytes<About>(request.bytes), request);
      } catch (...) {
        blame_self(contexts.core());
      }
    });
  };
  serve(kExplore, HandlerThreads::kQuickQueue, on_explore);
  serve(kRun, HandlerThreads::kUnlimitedQueue, on_run);
  serve(kGradient, HandlerThreads::kQuickQueue, on_gradient);
  serve(kAsk, HandlerThreads::kQuickQueue, on_ask);
  serve(kGiveUp, HandlerThreads::kQuickQueue, on_give_up);
  server.handle_internal(kRelease, HandlerThreads::kQuickQueue, [&contexts](const rpc::Request& request) {
    contexts.release_ended(from_bytes<Ledger>(request.bytes));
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
    complete(root, fmt::format("backward: root {}", edges.size()), core.devices());
    edges.push_back(root.tensor.edge);
  }
  Leader leader(contexts, context, deadline);
  const std::shared_ptr<void> in_context = contexts.enter({context});
  try {
    leader.explore(edges);
    leader.run(std::move(roots));
  } catch (...) {
    leader.give_up();
    blame_self(core);
  }
}

}  // namespace gradsync::detail::remote
