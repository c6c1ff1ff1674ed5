// A parameter's place in the Reducer's memory. It is a private part of <gradsync/torch.hpp>.
#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/util/strides.h>

#include <string>
#include <utility>

#include <gradsync/reducer.hpp>
#include <gradsync/torch/tensors.hpp>

namespace gradsync::detail::libtorch {

/// Returns a tensor in `memory`, which it keeps alive, so that the tensor may outlive the Reducer.
inline at::Tensor tensor_in(const Allocation& memory, void* data, at::IntArrayRef sizes, at::IntArrayRef strides,
                            at::ScalarType type) {
  const at::Device device = torch_device(memory.device());
  return at::from_blob(data, sizes, strides, [memory](void*) {}, at::TensorOptions(device).dtype(type), device);
}

/// Moves one parameter's gradient between its `.grad` and the Reducer.
class Slot {
 public:
  Slot(NamedTensor parameter, const Reducer& reducer, ParameterId id)
      : parameter_(std::move(parameter)),
        view_(tensor_in(reducer.arena(), reducer.gradient(id).data, tensor().sizes(), gradient_strides(tensor()),
                        tensor().scalar_type())) {}

  [[nodiscard]] const at::Tensor& tensor() const { return parameter_.tensor; }
  [[nodiscard]] std::string quoted() const { return parameter_.quoted(); }

  /// Returns false once the parameter has been converted or resized.
  [[nodiscard]] bool fits() const {
    return is_like_view(tensor()) && view_.strides().equals(gradient_strides(tensor()));
  }

  /// Puts `.grad` into the slot, or zeros if it is undefined.
  void load() {
    const at::Tensor& gradient = tensor().grad();
    if (!gradient.defined()) {
      view_.zero_();
    } else if (!is_view(gradient)) {
      check(gradient);
      view_.copy_(gradient);
    }
  }

  /// Makes the loaded slot take the place of `.grad`, or else makes sure that `.grad` is apart from it.
  void set_shared(bool as_view) {
    at::Tensor& gradient = tensor().mutable_grad();
    if (gradient.defined() && is_view(gradient) != as_view) gradient = as_view ? view_.detach() : view_.clone();
  }

  /// Makes the slot's contents the parameter's `.grad`.
  void store(bool as_view) {
    at::Tensor& gradient = tensor().mutable_grad();
    if (as_view) {
      gradient = view_.detach();
    } else if (gradient.defined()) {
      gradient.copy_(view_);
    } else {
      gradient = view_.clone();
    }
  }

 private:
  /// Autograd gives a gradient its parameter's strides, such as channels-last, unless the parameter has gaps.
  static at::DimVector gradient_strides(const at::Tensor& parameter) {
    if (parameter.is_non_overlapping_and_dense()) return at::DimVector(parameter.strides());
    return c10::contiguous_strides(parameter.sizes());
  }

  [[nodiscard]] bool is_like_view(const at::Tensor& other) const {
    return other.layout() == at::kStrided && other.scalar_type() == view_.scalar_type() &&
           other.device() == view_.device() && other.sizes() == view_.sizes();
  }

  [[nodiscard]] bool is_view(const at::Tensor& gradient) const {
    return is_like_view(gradient) && gradient.data_ptr() == view_.data_ptr();
  }

  void check(const at::Tensor& gradient) const {
    const auto reject = [&](const auto&... why) { throw UsageError(c10::str("the gradient of ", quoted(), why...)); };
    if (gradient.layout() != at::kStrided) reject(" is sparse, but only dense gradients are supported");
    if (gradient.requires_grad()) reject(" has a graph, but backward with create_graph is not supported");
    if (!is_like_view(gradient)) {
      reject(" is a ", gradient.toString(), gradient.sizes(), ", but was wrapped as a ", view_.toString(),
             view_.sizes());
    }
  }

  NamedTensor parameter_;
  at::Tensor view_;
};

}  // namespace gradsync::detail::libtorch
