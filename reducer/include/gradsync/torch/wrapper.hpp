// The part of the wrapper that does not depend on the module's type. It is a private part of <gradsync/torch.hpp>.
#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <gradsync/init.hpp>
#include <gradsync/torch/synchroniser.hpp>

namespace gradsync::detail::libtorch {

/// Keeps a module's replicas alike, and gives the module a new Synchroniser whenever its parameters have changed.
class Wrapper {
 public:
  Wrapper(std::shared_ptr<torch::nn::Module> module, const std::optional<ProcessGroup>& group,
          Synchroniser::Options options, bool broadcast_buffers)
      : module_(std::move(module)), options_(checked(std::move(options))), broadcast_buffers_(broadcast_buffers) {
    NamedTensors parameters = distinct(module_->named_parameters());
    if (parameters.empty()) reject("the module has no parameters");
    group_ = group ? std::make_shared<ProcessGroup>(*group) : default_group(device_of(parameters.front()));
    start(std::move(parameters));
  }

  [[nodiscard]] const ProcessGroup& group() const { return *group_; }
  [[nodiscard]] const std::shared_ptr<Progress>& progress() const { return progress_; }
  [[nodiscard]] Synchroniser& synchroniser() const { return *synchroniser_; }

  void before_forward() {
    // Checkpointing runs forward again in the middle of a pass.
    if (in_backward()) return;
    synchroniser_->before_forward();
    // A forward pass that records no graph may be one rank's own, so a change must wait for one that all ranks make.
    if (at::GradMode::is_enabled()) {
      NamedTensors parameters = distinct(module_->named_parameters());
      if (!synchroniser_->suits(parameters)) start(std::move(parameters));
    }
    // All ranks make the same averaged passes, so one broadcast for each matches however many forward passes they make.
    if (broadcast_buffers_ && broadcast_after_ != progress_->averaged_passes) {
      broadcast_from_rank_0(*group_, distinct(module_->named_buffers()));
      broadcast_after_ = progress_->averaged_passes;
    }
  }

  void compare_replicas() const { require_equal_values(*group_, distinct(module_->named_parameters())); }

 private:
  [[noreturn]] static void reject(const std::string& why) { throw UsageError("DistributedDataParallel: " + why); }

  static Synchroniser::Options checked(Synchroniser::Options options) {
    ReducerOptions& reducer = options.reducer;
    if (reducer.storage != Storage::views) reject("`storage` cannot be set; see gradient_as_bucket_view");
    if (reducer.op != ReduceOp::mean) reject("`op` must be mean; for a sum, multiply the loss by the world size");
    for (const auto& [set, option] : {std::pair{reducer.step_agreement, "step_agreement"},
                                      {reducer.sharded, "sharded"},
                                      {reducer.bucket_results, "bucket_results"}}) {
      if (set) reject(c10::str("`", option, "` is not supported, because it needs a loop that calls the Reducer"));
    }
    if (options.compare_every < 0) reject("`compare_replicas_every` is negative");
    reducer.send_unused_contents = true;
    return options;
  }

  static Device device_of(const NamedTensor& parameter) {
    const at::Device device = parameter.tensor.device();
    if (device.is_cpu()) return Device::host();
    if (!device.is_cuda()) reject(c10::str(parameter.quoted(), " is on ", device, ", not on the CPU or a CUDA device"));
    return Device::cuda(device.index());
  }

  /// Wrappers share a group, because two NCCL communicators that run at once can deadlock.
  static std::shared_ptr<ProcessGroup> default_group(Device device) {
    static std::mutex mutex;
    static std::map<std::string, std::weak_ptr<ProcessGroup>> groups;
    const std::scoped_lock lock(mutex);
    std::weak_ptr<ProcessGroup>& known = groups[torch_device(device).str()];
    std::shared_ptr<ProcessGroup> group = known.lock();
    if (!group) known = group = std::make_shared<ProcessGroup>(init({.device = device}));
    return group;
  }

  void check_trainable(const NamedTensor& parameter) const {
    const at::Tensor& tensor = parameter.tensor;
    if (!tensor.is_leaf()) reject(parameter.quoted() + " is computed from other tensors, so it gets no gradient");
    if (!gradient_dtype(tensor)) {
      reject(c10::str(parameter.quoted(), " is ", tensor.scalar_type(), ", but gradients are f64, f32, f16 or bf16"));
    }
    if (const at::Device own = torch_device(group_->device()); tensor.device() != own) {
      reject(c10::str(parameter.quoted(), " is on ", tensor.device(), ", but the group is on ", own));
    }
  }

  /// What one rank can reject comes before the first collective, so that a rejection leaves the group as it was.
  void start(NamedTensors parameters) {
    NamedTensors state = parameters;
    if (broadcast_buffers_) {
      for (NamedTensor& buffer : distinct(module_->named_buffers())) state.push_back(std::move(buffer));
    }
    require_dense(state);
    for (const NamedTensor& parameter : parameters) {
      if (parameter.tensor.requires_grad()) check_trainable(parameter);
    }
    require_equal_layouts(*group_, state);
    auto next = Synchroniser::make(*group_, std::move(parameters), options_, progress_, synchroniser_.get());
    broadcast_from_rank_0(*group_, state);
    synchroniser_ = std::move(next);
  }

  std::shared_ptr<torch::nn::Module> module_;
  Synchroniser::Options options_;
  bool broadcast_buffers_;
  std::shared_ptr<ProcessGroup> group_;
  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();
  std::shared_ptr<Synchroniser> synchroniser_;
  std::int64_t broadcast_after_ = 0;  ///< The number of averaged passes when the buffers were last broadcast.
};

}  // namespace gradsync::detail::libtorch
