#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace gradsync::detail::remote {

/// Keeps blocks of memory for reuse, since fresh host pages cost as much as the message that fills them, and freeing
/// CUDA's memory waits for the whole device. Before it grows, it frees its idle blocks if they are far more than was
/// ever in use at once, as they become when sizes keep changing. A block may outlive its pool. Thread-safe.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  using Allocate = std::function<std::shared_ptr<void>(std::size_t size_bytes)>;

  Pool(Allocate allocate, std::size_t most_idle_bytes)
      : allocate_(std::move(allocate)), most_idle_bytes_(most_idle_bytes) {}

  std::shared_ptr<void> take(std::size_t size_bytes);

 private:
  std::shared_ptr<void> find_or_allocate(std::size_t block_bytes);
  /// The blocks are freed when the result is dropped.
  std::shared_ptr<void> take_idle();
  void give_back(const std::shared_ptr<void>& block, std::size_t block_bytes);

  Allocate allocate_;
  std::size_t most_idle_bytes_;
  std::mutex mutex_;
  std::map<std::size_t, std::vector<std::shared_ptr<void>>> idle_;
  std::size_t idle_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t peak_used_bytes_ = 0;
};

}  // namespace gradsync::detail::remote
