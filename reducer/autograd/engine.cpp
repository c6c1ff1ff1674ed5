// The public handles.
#include <fmt/format.h>

#include "comm/base/buffer.hpp"
#include "comm/base/log.hpp"
#include "comm/base/reject.hpp"
#include "comm/device/host/reduce.hpp"
#include "comm/health/failure.hpp"
#include "reducer/autograd/backward.hpp"
#include "reducer/autograd/pass.hpp"

namespace gradsync::autograd {

using detail::reject;
using detail::remote::Contexts;
using detail::remote::DeviceContexts;

namespace {

/// The gradient of a loss with respect to itself.
rpc::Tensor one_like(const rpc::Tensor& loss, DeviceContexts& devices) {
  const Buffer& like = loss.buffer;
  detail::remote::DeviceContext& device = devices.of(like.device);
  const std::shared_ptr<void> memory = device.host_buffer(size_of(like.dtype));
  double wide = 1;
  float narrow = 1;
  detail::host::convert(like.dtype == DType::f64 ? Buffer{&wide, 1, DType::f64} : Buffer{&narrow, 1}, memory.get(),
                        like.dtype);
  return device.unstage({1, like.dtype, like.device, loss.shape}, {memory.get(), size_of(like.dtype), memory});
}

void complete(Root& root, const std::string& what, DeviceContexts& devices) {
  const Buffer& buffer = root.tensor.buffer;
  if (!root.tensor.edge.node) reject("{} has no edge, so nothing that needs a gradient led to it", what);
  if (!detail::is_floating(buffer.dtype)) reject("{} has the type {}", what, name_of(buffer.dtype));
  if (!root.gradient) {
    if (buffer.count != 1) reject("{} has {} elements, so its gradient must be given", what, buffer.count);
    root.gradient = one_like(root.tensor, devices);
  }
  detail::remote::admit_gradient(what + "'s gradient", *root.gradient, devices);
  detail::remote::require_like(buffer, root.gradient->buffer, *root.tensor.edge.node);
}

}  // namespace

Engine::Engine(rpc::Agent& agent) {
  const std::shared_ptr<detail::remote::Core> core = detail::remote::Access::core(agent);
  auto contexts = std::make_unique<Contexts>(*core);
  contexts_ = {core, contexts.get()};
  core->marshaller().attach(std::move(contexts));
  serve_autograd(*contexts_);
}

std::optional<ContextId> Engine::current() const { return contexts_->current(); }
std::size_t Engine::contexts() const { return contexts_->size(); }

std::optional<rpc::Tensor> Engine::gradient(ContextId context, const Edge& leaf) const {
  if (dynamic_cast<const detail::remote::LeafNode*>(leaf.node.get()) == nullptr) {
    reject("gradient: a context keeps one only for an edge from `leaf(name)`, and not for {}",
           leaf.node ? fmt::format("{:?}", leaf.node->name()) : "an empty edge");
  }
  std::optional<rpc::Tensor> gradient = contexts_->require(context)->gradient(leaf.node);
  if (gradient) contexts_->core().devices().to_current_stream(*gradient);
  return gradient;
}

Context::Context(const Engine& engine)
    : contexts_(engine.contexts_), id_(contexts_->begin()), owns_(true), entered_(contexts_->enter({id_})) {}

Context::Context(const Engine& engine, ContextId id) : contexts_(engine.contexts_), id_(id), owns_(false) {
  contexts_->require(id);
  entered_ = contexts_->enter({id});
}

Context::~Context() {
  if (contexts_->core().settings().in_forked_child()) {
    detail::keep_forever(std::move(entered_));
    return;
  }
  try {
    if (owns_) contexts_->end(id_);
  } catch (const std::exception& error) {
    detail::Log(contexts_->core().rank(), {}).warn("context {} was not released on all workers: {}", id_, error.what());
  }
}

void backward(const Context& context, std::vector<Root> roots, const BackwardOptions& options) {
  detail::remote::Core& core = context.contexts_->core();
  core.settings().require_own_process();
  const auto deadline = core.client().deadline_for(options.timeout);
  if (roots.empty()) reject("backward: there are no roots");
  for (std::size_t index = 0; Root & root : roots)
    complete(root, fmt::format("backward: root {}", index++), core.devices());
  lead_backward(*context.contexts_, context.id_, std::move(roots), deadline);
}

}  // namespace gradsync::autograd
