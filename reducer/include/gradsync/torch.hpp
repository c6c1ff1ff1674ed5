// DistributedDataParallel for a libtorch module; see docs/libtorch.md. This header is not compiled into the library, so
// only a program that includes it needs libtorch and C++20.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include <gradsync/init.hpp>
#include <gradsync/reducer.hpp>
#include <gradsync/torch/wrapper.hpp>

namespace gradsync {

/// Returns `local_device()` as libtorch names it: this rank's GPU, or the CPU if the process sees no GPU.
inline at::Device local_torch_device() { return detail::libtorch::torch_device(local_device()); }

/// The options of `DistributedDataParallel`. They must be the same on all ranks.
struct DataParallelOptions {
  /// The ranks to average over. The default is a group from `init` on the module's device, which wrappers share.
  std::optional<ProcessGroup> group{};
  /// Gives all ranks rank 0's buffers at the start, and at the first forward pass after each averaged backward pass.
  bool broadcast_buffers = true;
  /// Makes each `.grad` a view of the Reducer's memory, which saves a copy of the gradients. A gradient that you keep
  /// is then overwritten by the next backward pass, and hooks must not touch another parameter's `.grad`.
  bool gradient_as_bucket_view = false;
  /// Compares the ranks' parameters in the second averaged pass and after every this many. 0 turns that off.
  std::int64_t compare_replicas_every = 100;
  /// On a GPU, makes backward wait for the reduction, so that it throws if the step is lost. Turn it off only if your
  /// optimiser checks `skip_flag`, which those of libtorch do not.
  bool wait_for_device = true;
  /// The Reducer's options, such as `find_unused_parameters` and `bucket_bytes`. Setting `storage`, `op`,
  /// `step_agreement`, `sharded` or `bucket_results` is rejected, and `send_unused_contents` is always on.
  ReducerOptions reducer{};
};

/// The scope that `no_sync` returns. While it lives, backward passes only accumulate.
class NoSyncGuard {
 public:
  ~NoSyncGuard() { --progress_->no_sync_scopes; }
  NoSyncGuard(const NoSyncGuard&) = delete;
  NoSyncGuard& operator=(const NoSyncGuard&) = delete;

 private:
  template <class Wrapped>
  friend class DistributedDataParallelImpl;
  explicit NoSyncGuard(std::shared_ptr<detail::libtorch::Progress> progress) : progress_(std::move(progress)) {
    ++progress_->no_sync_scopes;
  }

  std::shared_ptr<detail::libtorch::Progress> progress_;
};

/// The module that a `DistributedDataParallel` holds, whose only child is the wrapped module, named "module".
///
/// While it lives, every backward pass outside `no_sync` that reaches its parameters or its outputs ends with the mean
/// over the ranks in `.grad`. All ranks must make the same number of such passes, one at a time. An exception in one
/// fails the group.
template <class Wrapped>
class DistributedDataParallelImpl : public torch::nn::Module {
 public:
  /// The constructor is collective and blocking, and gives all ranks rank 0's parameters and buffers. Throws
  /// `UsageError` for a tensor or an option that is not supported, and `GroupError` if the ranks' modules differ.
  explicit DistributedDataParallelImpl(std::shared_ptr<Wrapped> module, const DataParallelOptions& options = {})
      : Module("gradsync::DistributedDataParallel"),
        module_(module ? std::move(module) : throw UsageError("DistributedDataParallel: the module is null")),
        wrapper_(module_, options.group, synchroniser_options(options), options.broadcast_buffers) {
    // This comes before the child is registered, so that it leaves the mode of each submodule as it is.
    Module::train(module_->is_training());
    register_module("module", module_);
  }
  DistributedDataParallelImpl(const DistributedDataParallelImpl&) = delete;
  DistributedDataParallelImpl& operator=(const DistributedDataParallelImpl&) = delete;

  /// Runs the module's `forward`. First it broadcasts the buffers if that is due, and takes in parameters that have
  /// been unfrozen, added or converted. Both are collective.
  template <class... Arguments>
  decltype(auto) forward(Arguments&&... arguments) {
    const auto run = [](Wrapped& module, Arguments&&... given) -> decltype(auto) {
      return module.forward(std::forward<Arguments>(given)...);
    };
    return call(run, std::forward<Arguments>(arguments)...);
  }

  /// Like `forward`, but runs `function`, which is another method of the module or takes the module as its first
  /// argument.
  template <class Function, class... Arguments>
  decltype(auto) call(Function&& function, Arguments&&... arguments) {
    wrapper_.before_forward();
    using Result = std::invoke_result_t<Function, Wrapped&, Arguments...>;
    if constexpr (std::is_void_v<Result>) {
      std::invoke(std::forward<Function>(function), *module_, std::forward<Arguments>(arguments)...);
    } else {
      Result result = std::invoke(std::forward<Function>(function), *module_, std::forward<Arguments>(arguments)...);
      detail::libtorch::for_each_tensor(result, [&](const at::Tensor& t) { wrapper_.synchroniser().hook_output(t); });
      return result;
    }
  }

  /// Returns a scope in which backward passes only accumulate. The first pass after it averages the sum.
  [[nodiscard]] NoSyncGuard no_sync() const { return NoSyncGuard(wrapper_.progress()); }

  [[nodiscard]] const std::shared_ptr<Wrapped>& module() const { return module_; }  ///< Returns the wrapped module.
  [[nodiscard]] const ProcessGroup& group() const { return wrapper_.group(); }      ///< Returns the ranks' group.

  /// Fails the group, and throws a `GroupError` that names the parameter, if one differs between ranks. It is
  /// collective and blocking.
  void compare_replicas() const { wrapper_.compare_replicas(); }

  /// Returns the outcome of the last backward pass, for `Step::norm` and `Step::statistics`, or nothing before the
  /// first. It is valid until the next forward or backward pass.
  [[nodiscard]] std::optional<Step> last_step() const { return wrapper_.synchroniser().last_step(); }

  /// Returns `Reducer::skip_flag` as a scalar tensor. Ask for it in each step, since a change to the module replaces
  /// it.
  [[nodiscard]] at::Tensor skip_flag() const {
    const Allocation flag = wrapper_.synchroniser().reducer().skip_flag();
    return detail::libtorch::tensor_in(flag, flag.data(), {}, {}, at::kFloat);
  }

  /// These write and read the wrapped module alone, so a checkpoint is the same with and without the wrapper. They are
  /// not collective, so all ranks must load the same checkpoint.
  void save(torch::serialize::OutputArchive& archive) const override { module_->save(archive); }
  void load(torch::serialize::InputArchive& archive) override { module_->load(archive); }

 private:
  static detail::libtorch::Synchroniser::Options synchroniser_options(const DataParallelOptions& options) {
    return {options.reducer, options.gradient_as_bucket_view, options.wait_for_device, options.compare_replicas_every};
  }

  std::shared_ptr<Wrapped> module_;
  detail::libtorch::Wrapper wrapper_;
};

/// Makes a module data-parallel. It is a module holder like `torch::nn::Linear`: `->` reaches the methods of
/// `DistributedDataParallelImpl` and `torch::nn::Module`, and copies share one wrapper, which keeps the module alive.
template <class Wrapped>
class DistributedDataParallel : public torch::nn::ModuleHolder<DistributedDataParallelImpl<Wrapped>> {
 public:
  /// These wrap a module, given by a pointer or by a holder such as `torch::nn::Sequential`. They are collective.
  [[nodiscard]] explicit DistributedDataParallel(std::shared_ptr<Wrapped> module,
                                                 const DataParallelOptions& options = {})
      : Holder(std::make_shared<DistributedDataParallelImpl<Wrapped>>(std::move(module), options)) {}
  [[nodiscard]] explicit DistributedDataParallel(const torch::nn::ModuleHolder<Wrapped>& module,
                                                 const DataParallelOptions& options = {})
      : DistributedDataParallel(module.ptr(), options) {}

  /// Calls `forward`.
  template <class... Arguments>
  decltype(auto) operator()(Arguments&&... arguments) {
    // The holder's own operator takes the result of a `forward` that is a template to be void.
    return this->get()->forward(std::forward<Arguments>(arguments)...);
  }

 private:
  using Holder = torch::nn::ModuleHolder<DistributedDataParallelImpl<Wrapped>>;
};

}  // namespace gradsync
