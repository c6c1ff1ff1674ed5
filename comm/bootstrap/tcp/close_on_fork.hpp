#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace gradsync::detail::tcp {

/// Keeps a socket out of child processes while it lives. A data loader's worker would otherwise hold the connections of
/// a rank that has died open, and hold the store's port.
class CloseOnFork {
 public:
  explicit CloseOnFork(int descriptor) : descriptor_(descriptor) {
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    const std::lock_guard lock(registry().mutex);
    registry().descriptors.insert(descriptor);
  }
  ~CloseOnFork() {
    const std::lock_guard lock(registry().mutex);
    registry().descriptors.erase(descriptor_);
  }
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;

 private:
  struct Registry {
    std::mutex mutex;
    std::set<int> descriptors;
  };

  /// The registry is never destroyed, because a group with static storage may use it during exit.
  static Registry& registry() {
    static Registry* const made = [] {
      auto* fresh = new Registry;
      pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     [] {
                       for (const int descriptor : registry().descriptors) close(descriptor);
                       registry().descriptors.clear();
                       registry().mutex.unlock();
                     });
      return fresh;
    }();
    return *made;
  }

  int descriptor_;
};

}  // namespace gradsync::detail::tcp
