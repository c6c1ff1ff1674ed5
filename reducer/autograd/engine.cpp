// The public classes `Engine` and `Context`, which are handles to the agent's `Contexts`.
#include <fmt/format.h>

#include "comm/base/log.hpp"
#include "comm/base/reject.hpp"
#include "comm/health/failure.hpp"
#include "reducer/autograd/backward.hpp"

namespace gradsync::autograd {

using detail::reject;
using detail::remote::Contexts;

Engine::Engine(rpc::Agent& agent) {
  const std::shared_ptr<detail::remote::Core> core = detail::remote::Access::core(agent);
  auto contexts = std::make_unique<Contexts>(*core);
  contexts_ = {core, contexts.get()};
  core->marshaller().attach(std::move(contexts));
  register_autograd_handlers(*contexts_);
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
  run_backward(*context.contexts_, context.id_, std::move(roots), options.timeout);
}

}  // namespace gradsync::autograd
