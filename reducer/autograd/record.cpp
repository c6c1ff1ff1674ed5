#include "reducer/autograd/record.hpp"

#include "comm/base/reject.hpp"
#include "reducer/autograd/pass.hpp"

namespace gradsync::detail::remote {

std::uint64_t Record::add_send(const Tensor& tensor) {
  const auto node = std::make_shared<SendNode>(tensor);
  const std::lock_guard lock(mutex_);
  sends_.push_back(node);
  return sends_.size();
}

Edge Record::send(std::uint64_t origin) const {
  const std::lock_guard lock(mutex_);
  if (origin == kNoGradient || origin > sends_.size()) reject("the context has no send node {}", origin);
  return {sends_[origin - 1]};
}

void Record::add_gradient(const std::shared_ptr<Node>& leaf, Tensor gradient, DeviceContexts& devices) {
  const std::lock_guard lock(gradients_mutex_);
  accumulate(gradients_[leaf], std::move(gradient), *leaf, devices);
}

std::optional<Tensor> Record::gradient(const std::shared_ptr<Node>& leaf) const {
  if (incomplete_) reject("gradient: a backward pass has failed in this context, so its gradients are incomplete");
  const std::lock_guard lock(gradients_mutex_);
  const auto found = gradients_.find(leaf);
  return found == gradients_.end() ? std::nullopt : found->second;
}

std::shared_ptr<Pass> Record::add_pass(PassId id, const std::shared_ptr<Pass>& fresh) {
  const std::lock_guard lock(mutex_);
  if (ended_) reject("the context has ended");
  return passes_.emplace(id, fresh).first->second;
}

std::shared_ptr<Pass> Record::pass(PassId id) const {
  const std::lock_guard lock(mutex_);
  const auto found = passes_.find(id);
  return found == passes_.end() ? nullptr : found->second;
}

void Record::drop_pass(PassId id) {
  std::unique_lock lock(mutex_);
  const auto dropped = passes_.extract(id);
  lock.unlock();
}

void Record::end() {
  std::unique_lock lock(mutex_);
  ended_ = true;
  const auto passes = std::exchange(passes_, {});
  lock.unlock();
  for (const auto& [id, pass] : passes) pass->give_up("its context has ended");
}

}  // namespace gradsync::detail::remote
