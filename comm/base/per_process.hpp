#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>

namespace gradsync::detail {

/// A per-process singleton that lives while any `shared_ptr` to it exists. A forked child neither finds nor destroys
/// its parent's instance, because the child lacks that instance's threads.
template <class T>
class PerProcess {
 public:
  static std::shared_ptr<T> get_or_make() {
    Slot& own = slot();
    const std::lock_guard lock(own.mutex);
    auto instance = own.instance.lock();
    if (instance) return instance;
    instance.reset(new T, [pid = own.pid](T* made) {
      if (getpid() == pid) delete made;
    });
    own.instance = instance;
    return instance;
  }

  /// Returns the instance, or null if none is alive.
  static std::shared_ptr<T> get() {
    Slot& own = slot();
    const std::lock_guard lock(own.mutex);
    return own.instance.lock();
  }

 private:
  struct Slot {
    pid_t pid = getpid();
    std::mutex mutex{};
    std::weak_ptr<T> instance{};
    /// Keeps an ancestor's slot reachable, so that leak checkers stay quiet.
    Slot* inherited = nullptr;
  };

  static Slot& slot() {
    static std::atomic<Slot*> current = nullptr;
    Slot* known = current;
    if (known != nullptr && known->pid == getpid()) return *known;
    auto fresh = std::make_unique<Slot>();
    fresh->inherited = known;
    return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
  }
};

}  // namespace gradsync::detail
