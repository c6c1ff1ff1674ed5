// Drives a Reducer from autograd's hooks. It is a private part of <gradsync/torch.hpp>.
//
// The first hook of a backward pass begins the Reducer's pass, and asks autograd for a call at the end. A parameter's
// hook loads its gradient into its slot and marks it ready. The call at the end loads the slots that no hook reached,
// finishes the Reducer's pass, and stores the means in `.grad`.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <gradsync/reducer.hpp>
#include <gradsync/torch/autograd_hooks.hpp>
#include <gradsync/torch/replica.hpp>
#include <gradsync/torch/slot.hpp>

namespace gradsync::detail::libtorch {

/// What a wrapper keeps when a change to its module makes it replace its Synchroniser.
struct Progress {
  std::atomic<int> no_sync_scopes = 0;
  std::atomic<std::int64_t> averaged_passes = 0;
};

class Synchroniser : public std::enable_shared_from_this<Synchroniser> {
 public:
  struct Options {
    ReducerOptions reducer;
    bool as_view;
    bool wait_for_device;
    std::int64_t compare_every;
  };

  /// `parameters` are all of the module's. Those that are trainable get a slot. So do those that have one in
  /// `previous`, so that a module that is frozen and unfrozen in turns, as in a GAN, keeps its Reducer.
  static std::shared_ptr<Synchroniser> make(const ProcessGroup& group, NamedTensors parameters, Options options,
                                            std::shared_ptr<Progress> progress, const Synchroniser* previous) {
    const auto earlier = [&](const at::Tensor& tensor) { return previous ? previous->find(tensor) : nullptr; };
    NamedTensors reduced;
    for (const NamedTensor& each : parameters) {
      const Entry* before = earlier(each.tensor);
      if (each.tensor.requires_grad() || (before != nullptr && before->slot.fits())) {
        reduced.push_back(each);
      }
    }
    const StreamGuard guard(group.device(), current_stream_of_torch(group.device()));
    std::shared_ptr<Synchroniser> made(
        new Synchroniser(group, std::move(parameters), reduced, std::move(options), std::move(progress)));
    for (Entry& entry : made->entries_) {
      if (const Entry* before = earlier(entry.slot.tensor())) entry.used = before->used;
    }
    made->hook_parameters();
    return made;
  }

  /// Returns whether this still suits a module that now has `parameters`.
  [[nodiscard]] bool suits(const NamedTensors& parameters) const {
    if (parameters.size() != parameters_.size()) return false;
    auto entry = entries_.begin();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const at::Tensor& tensor = parameters[i].tensor;
      if (!tensor.is_same(parameters_[i].tensor)) return false;
      if (entry != entries_.end() && entry->slot.tensor().is_same(tensor)) {
        if (!(entry++)->slot.fits()) return false;
      } else if (tensor.requires_grad()) {
        return false;
      }
    }
    return true;
  }

  /// Throws if an earlier pass has failed.
  void before_forward() {
    const std::scoped_lock lock(mutex_);
    forward_thread_ = std::this_thread::get_id();
    // The last pass may have thrown on another thread, or in a node whose graph still holds its `EndOfBackward`.
    if (pass_ || has_stale_gradients_) fail(kThrew);
    group_.check();
    hook_parameters();
  }

  /// Makes a backward pass through `output` take part in the reduction, even if it reaches no parameter on this rank.
  void hook_output(const at::Tensor& output) {
    if (!output.defined() || !output.grad_fn() || std::ranges::none_of(entries_, &Entry::is_trainable)) return;
    output.grad_fn()->add_pre_hook(std::make_unique<Observer>([weak = weak_from_this()](const Gradients&) {
      if (const auto self = weak.lock(); self && accumulates_everywhere()) self->or_fail([&] { self->begin(); });
    }));
  }

  [[nodiscard]] const Reducer& reducer() const { return reducer_; }
  [[nodiscard]] const std::optional<Step>& last_step() const { return last_step_; }

 private:
  static constexpr const char* kThrew = "backward threw an exception, so its gradients cannot be averaged";

  struct Entry {
    Slot slot;
    std::unique_ptr<AccumulationHook> hook{};
    bool used = false;    ///< This rank has added to the gradient since the last reduction.
    bool loaded = false;  ///< The slot holds the gradient for the pass that is running.

    [[nodiscard]] bool is_trainable() const { return slot.tensor().requires_grad(); }
  };

  struct Pass {
    bool sync;
    c10::Stream stream;
  };

  Synchroniser(const ProcessGroup& group, NamedTensors parameters, const NamedTensors& reduced, Options options,
               std::shared_ptr<Progress> progress)
      : group_(group),
        parameters_(std::move(parameters)),
        options_(std::move(options)),
        progress_(std::move(progress)),
        reducer_(group, declare(reduced, options_.reducer.overlap), options_.reducer) {
    for (ParameterId id = 0; id < reduced.size(); ++id) {
      entries_.push_back({Slot(reduced[id], reducer_, id)});
    }
  }

  /// Without overlap, a hook may fire any number of times, as that of a layer does which is recomputed twice.
  static std::vector<Parameter> declare(const NamedTensors& reduced, bool overlap) {
    std::vector<Parameter> declared;
    for (const auto& [name, tensor] : reduced) {
      declared.push_back(
          {name, tensor.sizes().vec(), gradient_dtype(tensor).value_or(DType::u8), overlap ? 1 : kUnknownHooks});
    }
    return declared;
  }

  [[nodiscard]] const Entry* find(const at::Tensor& tensor) const {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& e) { return e.slot.tensor().is_same(tensor); });
    return found == entries_.end() ? nullptr : &*found;
  }

  void hook_parameters() {
    for (ParameterId id = 0; id < entries_.size(); ++id) {
      Entry& entry = entries_[id];
      if (!entry.is_trainable() || (entry.hook && entry.hook->is_on(entry.slot.tensor()))) continue;
      entry.hook = std::make_unique<AccumulationHook>(
          entry.slot.tensor(), [weak = weak_from_this(), id](const Gradients& incoming) {
            if (const auto self = weak.lock()) self->or_fail([&] { self->on_gradient(id, incoming[0].defined()); });
          });
    }
  }

  /// Runs a part of a pass. The other ranks may be waiting for it, so they must hear of any error.
  template <class Part>
  void or_fail(const Part& part) {
    const std::scoped_lock lock(mutex_);
    const at::NoGradGuard no_grad;
    try {
      part();
    } catch (const std::exception& error) {
      fail(error.what());
      throw;
    }
  }

  /// Leaves no gradient that an optimiser could apply, since some are local and some are partly reduced.
  void fail(const char* reason) {
    stop(reason);
    for (const Entry& entry : entries_) entry.slot.tensor().mutable_grad().reset();
    has_stale_gradients_ = false;
  }

  void stop(const char* reason) {
    group_.abort(reason);
    reducer_.cancel();
    pass_.reset();
    last_step_.reset();
    has_stale_gradients_ = true;
  }

  void on_exception() {
    const std::scoped_lock lock(mutex_);
    if (!pass_) return;
    // A GPU's autograd thread may get here after the caller has caught the exception and begun to use the gradients.
    std::this_thread::get_id() == forward_thread_ ? fail(kThrew) : stop(kThrew);
  }

  void begin() {
    if (pass_) return;
    const bool sync = progress_->no_sync_scopes == 0;
    last_step_.reset();
    reducer_.begin({.sync = sync, .stream = stream()});
    pass_ = {sync, current_torch_stream(group_.device())};
    EndOfBackward::queue(std::make_shared<EndOfBackward>(
        [weak = weak_from_this()] {
          if (const auto self = weak.lock()) self->or_fail([&] { self->finish(); });
        },
        [weak = weak_from_this()] {
          if (const auto self = weak.lock()) self->on_exception();
        }));
    for (ParameterId id = 0; id < entries_.size(); ++id) {
      entries_[id].loaded = false;
      // No hook will come for a frozen parameter, and its bucket should not hold up the later ones.
      if (sync && !entries_[id].is_trainable()) send_unreached(id);
    }
  }

  void on_gradient(ParameterId id, bool is_defined) {
    Entry& entry = entries_[id];
    if (!entry.is_trainable()) return;
    begin();
    if (!is_defined && options_.reducer.find_unused_parameters) return;
    if (is_defined && !entry.slot.tensor().grad().defined()) {
      throw UsageError("a hook has taken the gradient of " + entry.slot.quoted() + " away before it was averaged");
    }
    const bool again = std::exchange(entry.loaded, true);
    entry.used = true;
    if (pass_ && pass_->sync) {
      if (again && options_.reducer.overlap) {
        throw UsageError("the gradient of " + entry.slot.quoted() +
                         " grew after it was sent. If nested backward passes share a parameter, set overlap to false");
      }
      entry.slot.load();
      entry.slot.set_shared(is_view(entry));
    } else if (again) {
      return;
    }
    reducer_.mark_ready(id, {.stream = stream()});
  }

  /// Sends a gradient that this pass does not write. It may still hold what earlier passes wrote.
  void send_unreached(ParameterId id) {
    Entry& entry = entries_[id];
    entry.slot.load();
    entry.loaded = true;
    if (entry.used || !(options_.reducer.find_unused_parameters || entry.is_trainable())) {
      reducer_.mark_ready(id, {.stream = stream()});
    } else if (options_.reducer.find_unused_parameters) {
      // `mark_unused` names no stream, so the Reducer waits only for that of the pass.
      order_pass_after_current_stream();
      reducer_.mark_unused(id);
    }
  }

  void order_pass_after_current_stream() {
    const c10::Stream current = current_torch_stream(group_.device());
    if (!pass_ || current == pass_->stream) return;
    c10::Event event(current.device_type());
    event.record(current);
    event.block(pass_->stream);
  }

  void finish() {
    const bool sync = pass_ && pass_->sync;
    for (ParameterId id = 0; sync && id < entries_.size(); ++id) {
      if (!entries_[id].loaded) send_unreached(id);
    }
    const Step step = reducer_.finish({.stream = stream()});
    if (sync) {
      if (options_.wait_for_device) step.synchronize();
      store_means(step);
      const std::int64_t passes = ++progress_->averaged_passes;
      // The second pass follows the first update, which is where most mistakes already show.
      if (options_.compare_every > 0 && (passes == 2 || passes % options_.compare_every == 0)) {
        require_equal_values(group_, parameters_);
      }
    }
    last_step_ = step;
    pass_.reset();
  }

  void store_means(const Step& step) {
    for (ParameterId id = 0; id < entries_.size(); ++id) {
      Entry& entry = entries_[id];
      const bool has_mean = options_.reducer.find_unused_parameters
                                ? step.used(id)
                                : entry.is_trainable() || entry.slot.tensor().grad().defined();
      if (has_mean) entry.slot.store(is_view(entry));
      entry.used = false;
    }
  }

  /// Another hook on the node, such as a second wrapper's, would read a view while it is being reduced.
  [[nodiscard]] bool is_view(const Entry& entry) const {
    return options_.as_view && entry.hook && entry.hook->is_alone();
  }

  [[nodiscard]] Stream stream() const { return current_stream_of_torch(group_.device()); }

  ProcessGroup group_;
  NamedTensors parameters_;
  Options options_;
  std::shared_ptr<Progress> progress_;
  Reducer reducer_;
  std::vector<Entry> entries_;

  /// Hooks run on the caller's thread and on a GPU's. If queueing an `EndOfBackward` throws, that locks this again.
  std::recursive_mutex mutex_;
  std::thread::id forward_thread_ = std::this_thread::get_id();
  std::optional<Pass> pass_;
  std::optional<Step> last_step_;
  bool has_stale_gradients_ = false;
};

}  // namespace gradsync::detail::libtorch
