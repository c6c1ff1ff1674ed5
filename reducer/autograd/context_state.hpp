#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "comm/base/reject.hpp"
#include "reducer/autograd/nodes.hpp"

namespace gradsync::detail::remote {

class Pass;

/// Numbered like contexts, by the worker that starts it.
using PassId = std::uint64_t;

/// What one worker holds of one context. Thread-safe.
class ContextState {
 public:
  /// Returns the tensor's origin.
  std::uint64_t add_send(const Tensor& tensor) {
    const auto node = std::make_shared<SendNode>(tensor);
    const std::lock_guard lock(mutex_);
    sends_.push_back(node);
    return sends_.size();
  }

  Edge send(std::uint64_t send_id) const {
    const std::lock_guard lock(mutex_);
    if (send_id == kNoGradient || send_id > sends_.size()) reject("the context has no send node {}", send_id);
    return {sends_[send_id - 1]};
  }

  void add_gradient(const std::shared_ptr<Node>& leaf, Tensor gradient, DeviceContexts& devices) {
    const std::lock_guard lock(gradients_mutex_);
    accumulate(gradients_[leaf], std::move(gradient), *leaf, devices);
  }

  /// Throws after `mark_incomplete`.
  std::optional<Tensor> gradient(const std::shared_ptr<Node>& leaf) const {
    if (incomplete_) reject("gradient: a backward pass has failed in this context, so its gradients are incomplete");
    const std::lock_guard lock(gradients_mutex_);
    const auto found = gradients_.find(leaf);
    return found == gradients_.end() ? std::nullopt : found->second;
  }

  /// Notes that a pass has failed before all its nodes on this worker had run.
  void mark_incomplete() { incomplete_ = true; }

  /// Returns the pass with that id, which is `fresh` unless there is one. Rejected after `end`.
  std::shared_ptr<Pass> add_pass(PassId id, const std::shared_ptr<Pass>& fresh) {
    const std::lock_guard lock(mutex_);
    if (ended_) reject("the context has ended");
    return passes_.emplace(id, fresh).first->second;
  }

  /// Null if there is none.
  std::shared_ptr<Pass> pass(PassId id) const {
    const std::lock_guard lock(mutex_);
    const auto found = passes_.find(id);
    return found == passes_.end() ? nullptr : found->second;
  }

  void drop_pass(PassId id) {
    std::unique_lock lock(mutex_);
    const auto dropped = passes_.extract(id);
    lock.unlock();
  }

  /// Gives up its passes.
  [[nodiscard]] std::map<PassId, std::shared_ptr<Pass>> end() {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    return std::exchange(passes_, {});
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Node>> sends_;
  std::map<PassId, std::shared_ptr<Pass>> passes_;
  bool ended_ = false;
  std::atomic<bool> incomplete_ = false;
  /// Of its own, since adding takes long.
  mutable std::mutex gradients_mutex_;
  std::map<std::shared_ptr<Node>, std::optional<Tensor>> gradients_;
};

}  // namespace gradsync::detail::remote
