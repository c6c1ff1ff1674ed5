// Makes the ranks' copies of a module equal, and checks that they still are. It is a private part of
// <gradsync/torch.hpp>.
#pragma once

#include <ATen/ops/tensor.h>
#include <torch/ordered_dict.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include <gradsync/process_group.hpp>
#include <gradsync/torch/tensors.hpp>

namespace gradsync::detail::libtorch {

/// Lists a module's parameters or buffers. A tied tensor comes once, under its first name.
inline NamedTensors distinct(const torch::OrderedDict<std::string, at::Tensor>& registered) {
  NamedTensors tensors;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : registered) {
    if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second) tensors.push_back({item.key(), *item});
  }
  return tensors;
}

inline void require_dense(const NamedTensors& tensors) {
  for (const NamedTensor& each : tensors) {
    const at::Tensor& tensor = each.tensor;
    if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested() || tensor.is_meta()) {
      throw UsageError(c10::str("DistributedDataParallel: ", each.quoted(), " is a ", tensor.toString(),
                                ", but only ordinary dense tensors are supported"));
    }
  }
}

/// Gives each tensor one block of bytes on the group's device. That is the tensor's own memory where possible, and a
/// copy if the tensor has gaps, lies on another device, or overlaps another tensor.
class TensorBytes {
 public:
  TensorBytes(const NamedTensors& tensors, Device device) : buffers_(tensors.size()) {
    std::vector<std::pair<std::uintptr_t, std::size_t>> by_address;
    by_address.reserve(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      by_address.emplace_back(reinterpret_cast<std::uintptr_t>(tensors[i].tensor.data_ptr()), i);
    }
    std::ranges::sort(by_address);
    std::uintptr_t taken_until = 0;
    for (const auto& [address, i] : by_address) {
      const at::Tensor tensor = without_repeats(tensors[i].tensor);
      if (tensor.device() == torch_device(device) && tensor.is_non_overlapping_and_dense() && address >= taken_until) {
        taken_until = address + tensor.nbytes();
        buffers_[i] = bytes_of(tensor, device);
      } else {
        copies_.emplace_back(tensor, tensor.to(torch_device(device), tensor.scalar_type(), false, /*copy=*/true));
        buffers_[i] = bytes_of(copies_.back().second, device);
      }
    }
  }

  [[nodiscard]] const std::vector<Buffer>& buffers() const { return buffers_; }

  void copy_back() const {
    for (const auto& [tensor, copy] : copies_) tensor.copy_(copy);
  }

 private:
  /// An expanded tensor cannot be written to, so its repeated dimensions are cut to one element. The result has a
  /// version counter of its own, so a write does not invalidate a graph that has saved the tensor.
  static at::Tensor without_repeats(const at::Tensor& tensor) {
    at::Tensor data = tensor.variable_data();
    for (std::int64_t dim = 0; dim < data.dim(); ++dim) {
      if (data.stride(dim) == 0 && data.size(dim) > 1) data = data.narrow(dim, 0, 1);
    }
    return data;
  }

  std::vector<Buffer> buffers_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

inline void broadcast_from_rank_0(const ProcessGroup& group, const NamedTensors& tensors) {
  if (tensors.empty() || group.size() == 1) return;
  const StreamGuard guard(group.device(), current_stream_of_torch(group.device()));
  const TensorBytes bytes(tensors, group.device());
  group.broadcast(bytes.buffers(), 0).wait();
  bytes.copy_back();
}

/// Fails the group if a tensor's bits differ between ranks. `complaint` is given that tensor's position.
inline void require_equal(const ProcessGroup& group, const NamedTensors& tensors,
                          const std::function<std::string(std::size_t)>& complaint) {
  if (tensors.empty() || group.size() == 1) return;
  const StreamGuard guard(group.device(), current_stream_of_torch(group.device()));
  const TensorBytes bytes(tensors, group.device());
  if (const auto divergence = group.compare_replicas(bytes.buffers())) {
    const std::string message = complaint(divergence->buffer);
    group.abort(message);
    throw GroupError(message, divergence->ranks);
  }
}

inline void require_equal_values(const ProcessGroup& group, const NamedTensors& parameters) {
  require_equal(group, parameters, [&](std::size_t i) {
    return "the replicas have diverged: " + parameters[i].quoted() +
           " differs between ranks. All ranks must make the same updates, and only from averaged gradients";
  });
}

/// Tensors travel as they lie in memory, so ranks whose strides differ would silently mix up their elements.
inline void require_equal_layouts(const ProcessGroup& group, const NamedTensors& tensors) {
  const auto as_tensor = [](std::size_t number) { return at::tensor(static_cast<std::int64_t>(number)); };
  require_equal(group, {{"count", as_tensor(tensors.size())}},
                [](std::size_t) { return "the ranks' modules differ in their number of parameters and buffers"; });
  NamedTensors layouts;
  for (const auto& [name, tensor] : tensors) {
    std::string layout = c10::str(name, tensor.sizes(), tensor.scalar_type(), tensor.requires_grad());
    for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.size(dim) > 1) layout += c10::str(' ', tensor.stride(dim));
    }
    layouts.push_back({name, as_tensor(std::hash<std::string>()(layout))});
  }
  require_equal(group, layouts, [&](std::size_t i) {
    return "the ranks' modules differ in the name, shape, strides, type or requires_grad of " + tensors[i].quoted();
  });
}

}  // namespace gradsync::detail::libtorch
