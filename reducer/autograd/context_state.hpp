#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "comm/base/reject.hpp"
#include "reducer/autograd/nodes.hpp"

namespace gradsync::detail::remote {

class Pass;

/// Identifies a backward pass. Like a context id, it combines the coordinator's rank with a counter.
using PassId = std::uint64_t;

/// One worker's state of one context: its send nodes, its running passes and its leaves' gradients. Thread-safe.
class ContextState {
 public:
  /// Creates a send node for the tensor, and returns its send id.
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

  /// Returns the leaf's accumulated gradient, if it has one. Throws after `mark_incomplete`.
  std::optional<Tensor> gradient(const std::shared_ptr<Node>& leaf) const {
    if (incomplete_) reject("gradient: a backward pass has failed in this context, so its gradients are incomplete");
    const std::lock_guard lock(gradients_mutex_);
    const auto found = gradients_.find(leaf);
    return found == gradients_.end() ? std::nullopt : found->second;
  }

  /// Notes that a pass has failed before all its nodes on this worker had run.
  void mark_incomplete() { incomplete_ = true; }

  /// Returns the pass with this id, after registering `fresh` if there is none yet. Throws once the context has ended.
  std::shared_ptr<Pass> add_pass(PassId id, const std::shared_ptr<Pass>& fresh) {
    const std::lock_guard lock(mutex_);
    if (ended_) reject("the context has ended");
    return passes_.emplace(id, fresh).first->second;
  }

  /// Returns null if the pass has ended or never reached this worker.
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

  /// Rejects further passes, and returns the running ones for the caller to abort.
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
  /// The gradients have a mutex of their own, since adding tensors is slow.
  mutable std::mutex gradients_mutex_;
  std::map<std::shared_ptr<Node>, std::optional<Tensor>> gradients_;
};

}  // namespace gradsync::detail::remote
