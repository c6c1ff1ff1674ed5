#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "reducer/autograd/nodes.hpp"

namespace gradsync::detail::remote {

class Pass;

/// Numbered like contexts, by the worker that starts it.
using PassId = std::uint64_t;

/// What one worker holds of one context. Thread-safe.
class Record {
 public:
  /// Returns the tensor's origin.
  std::uint64_t add_send(const Tensor& tensor);
  Edge send(std::uint64_t origin) const;

  void add_gradient(const std::shared_ptr<Node>& leaf, Tensor gradient, DeviceContexts& devices);
  /// Throws after `mark_incomplete`.
  std::optional<Tensor> gradient(const std::shared_ptr<Node>& leaf) const;
  /// Notes that a pass has failed before all its nodes on this worker had run.
  void mark_incomplete() { incomplete_ = true; }

  /// Returns the pass with that id, which is `fresh` unless there is one. Rejected after `end`.
  std::shared_ptr<Pass> add_pass(PassId id, const std::shared_ptr<Pass>& fresh);
  /// Null if there is none.
  std::shared_ptr<Pass> pass(PassId id) const;
  void drop_pass(PassId id);
  /// Gives up its passes.
  void end();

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
