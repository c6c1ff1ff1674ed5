#pragma once

#include <memory>
#include <utility>
#include <vector>

namespace gradsync::detail::remote {

/// A user's deleter may block, as cudaFree or an interpreter's lock does, and the progress thread must not. While that
/// thread has a `Disposal`, the `foreign` owners that it drops end up there, for another thread to destroy.
class Disposal {
 public:
  Disposal() { active = this; }
  ~Disposal() { active = nullptr; }
  Disposal(const Disposal&) = delete;
  Disposal& operator=(const Disposal&) = delete;

  static std::shared_ptr<void> foreign(std::shared_ptr<void> owner) {
    void* const data = owner.get();
    return {data, [held = std::move(owner)](void*) mutable {
              std::shared_ptr<void> released = std::move(held);
              if (active != nullptr) active->owners_.push_back(std::move(released));
            }};
  }

  std::vector<std::shared_ptr<void>> take() { return std::exchange(owners_, {}); }

 private:
  static inline thread_local Disposal* active = nullptr;
  std::vector<std::shared_ptr<void>> owners_;
};

}  // namespace gradsync::detail::remote
