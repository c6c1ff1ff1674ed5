// Everything that the wrapper asks of autograd's engine. It is a private part of <gradsync/torch.hpp>.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

namespace gradsync::detail::libtorch {

using NodePointer = decltype(torch::autograd::Edge::function);
using Gradients = torch::autograd::variable_list;

inline bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

/// Returns false in `torch::autograd::grad` and in a backward pass with `inputs`, which may write no `.grad` at all.
inline bool accumulates_everywhere() {
  const auto* selected = torch::autograd::get_current_graph_task_exec_info();
  return selected == nullptr || selected->empty();
}

/// A hook that can go before or after a node. It is shown the gradients that flow into the node, and changes none.
class Observer final : public torch::autograd::FunctionPreHook, public torch::autograd::FunctionPostHook {
 public:
  explicit Observer(std::function<void(const Gradients&)> observe) : observe_(std::move(observe)) {}

  Gradients operator()(const Gradients& incoming) override { return (*this)(incoming, incoming); }
  Gradients operator()(const Gradients& outgoing, const Gradients& incoming) override {
    observe_(incoming);
    return outgoing;
  }

 private:
  std::function<void(const Gradients&)> observe_;
};

/// While this lives, `observe` is called whenever backward has added to the parameter's `.grad`. The hook is on the
/// parameter's AccumulateGrad node, so it runs after the user's hooks on the tensor and takes the place of none.
class AccumulationHook {
 public:
  AccumulationHook(const at::Tensor& parameter, std::function<void(const Gradients&)> observe)
      : node_(torch::autograd::impl::grad_accumulator(parameter)),
        key_(node_->add_post_hook(std::make_unique<Observer>(std::move(observe)))) {}
  ~AccumulationHook() { node_->del_post_hook(key_); }
  AccumulationHook(const AccumulationHook&) = delete;
  AccumulationHook& operator=(const AccumulationHook&) = delete;

  /// Converting a parameter gives it a new node, which lacks the hook.
  [[nodiscard]] bool is_on(const at::Tensor& parameter) const {
    return torch::autograd::impl::try_get_grad_accumulator(parameter) == node_;
  }

  [[nodiscard]] bool is_alone() const { return node_->post_hooks().size() == 1; }

 private:
  NodePointer node_;
  std::uintptr_t key_;
};

/// Calls one of two functions when the running backward pass ends. Autograd announces no exception, but it drops the
/// callbacks of a pass that has thrown, and they are this object's only owners.
class EndOfBackward {
 public:
  EndOfBackward(std::function<void()> on_success, std::function<void()> on_exception)
      : on_success_(std::move(on_success)), on_exception_(std::move(on_exception)) {}
  ~EndOfBackward() {
    if (on_success_) on_exception_();
  }
  EndOfBackward(const EndOfBackward&) = delete;
  EndOfBackward& operator=(const EndOfBackward&) = delete;

  static void queue(std::shared_ptr<EndOfBackward> end) {
    torch::autograd::Engine::get_default_engine().queue_callback([end = std::move(end)] {
      // If a node is still running, it has made a nested pass, as checkpointing does, and the outer pass goes on.
      if (const NodePointer outer = torch::autograd::get_current_node()) {
        outer->add_post_hook(std::make_unique<Observer>([waiting = end](const Gradients&) mutable {
          if (waiting) queue(std::exchange(waiting, nullptr));
        }));
      } else {
        std::exchange(end->on_success_, nullptr)();
      }
    });
  }

 private:
  std::function<void()> on_success_;
  std::function<void()> on_exception_;
};

}  // namespace gradsync::detail::libtorch
