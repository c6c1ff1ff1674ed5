#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "comm/base/buffer.hpp"
#include "comm/rpc/disposal.hpp"

namespace gradsync::detail::remote {

/// A caching allocator. Faulting in fresh host pages costs as much as receiving the message, and `cudaFree` waits for
/// the whole device. Before the pool grows, it frees its idle blocks if they far exceed its peak use, which happens
/// when sizes keep changing. A block may outlive its pool. Thread-safe.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  using Allocate = std::function<std::shared_ptr<void>(std::size_t size_bytes)>;

  Pool(Allocate allocate, std::size_t max_idle_bytes)
      : allocate_(std::move(allocate)), max_idle_bytes_(max_idle_bytes) {}

  std::shared_ptr<void> take(std::size_t size_bytes) {
    // There are four size classes for each power of two, so at most a fifth of a large block is wasted.
    const std::size_t step = std::max<std::size_t>(std::bit_floor(size_bytes) / 4, 256);
    const std::size_t block_bytes = ceil_div(std::max<std::size_t>(size_bytes, 1), step) * step;
    const std::shared_ptr<void> block = find_or_allocate(block_bytes);
    {
      const std::lock_guard lock(mutex_);
      used_bytes_ += block_bytes;
      peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
    }
    return {block.get(), [pool = weak_from_this(), held = block, block_bytes](void*) mutable {
              const std::shared_ptr<void> released = std::move(held);
              if (const auto alive = pool.lock()) alive->give_back(released, block_bytes);
            }};
  }

 private:
  std::shared_ptr<void> find_or_allocate(std::size_t block_bytes) {
    std::unique_lock lock(mutex_);
    if (auto& blocks = idle_[block_bytes]; !blocks.empty()) {
      std::shared_ptr<void> block = std::move(blocks.back());
      blocks.pop_back();
      idle_bytes_ -= block_bytes;
      return block;
    }
    constexpr std::size_t kAlwaysKeptBytes = std::size_t{256} << 20;
    const bool too_many_idle = idle_bytes_ > std::max(kAlwaysKeptBytes, 2 * peak_used_bytes_);
    lock.unlock();
    if (too_many_idle) Disposal::foreign(take_idle()).reset();
    try {
      return allocate_(block_bytes);
    } catch (const std::exception&) {
      // Idle blocks of other sizes may be what fills the memory.
      take_idle().reset();
      return allocate_(block_bytes);
    }
  }

  /// Removes all idle blocks from the pool. They are freed when the result is dropped.
  std::shared_ptr<void> take_idle() {
    const std::lock_guard lock(mutex_);
    idle_bytes_ = 0;
    return std::make_shared<decltype(idle_)>(std::exchange(idle_, {}));
  }

  void give_back(const std::shared_ptr<void>& block, std::size_t block_bytes) {
    const std::lock_guard lock(mutex_);
    used_bytes_ -= block_bytes;
    if (block_bytes > max_idle_bytes_ - idle_bytes_) return;
    idle_[block_bytes].push_back(block);
    idle_bytes_ += block_bytes;
  }

  Allocate allocate_;
  std::size_t max_idle_bytes_;
  std::mutex mutex_;
  std::map<std::size_t, std::vector<std::shared_ptr<void>>> idle_;
  std::size_t idle_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t peak_used_bytes_ = 0;
};

}  // namespace gradsync::detail::remote
