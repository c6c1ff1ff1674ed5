#include "comm/base/fork.hpp"

#include <pthread.h>

#include <mutex>
#include <system_error>
#include <vector>

#include "comm/base/reject.hpp"

namespace gradsync::detail {

class Inheritable::Registry {
 public:
  /// The registry is never destroyed, because a group with static storage may use it during exit.
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  void add(const std::shared_ptr<Inheritable>& object) {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [](const Entry& entry) { return entry.object.expired(); });
    entries_.push_back({object});
  }

 private:
  struct Entry {
    std::weak_ptr<Inheritable> object;
    /// A forked child takes this reference, so that the object's destructor never runs there.
    std::shared_ptr<Inheritable> kept{};
  };

  Registry() {
    const int error =
        pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); }, [] { get().inherit(); });
    if (error != 0) throw std::system_error(error, std::generic_category(), "pthread_atfork");
  }

  void inherit() noexcept {
    for (Entry& entry : entries_) {
      entry.kept = entry.object.lock();
      if (entry.kept) entry.kept->inherited_ = true;
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<Entry> entries_;
};

void Inheritable::track(const std::shared_ptr<Inheritable>& object) { Registry::get().add(object); }

void Inheritable::reject_inherited(const char* call) {
  reject("{}: this process is a forked child, and only its parent can use the group and its Reducers", call);
}

}  // namespace gradsync::detail
