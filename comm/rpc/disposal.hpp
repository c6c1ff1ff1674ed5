#pragma once

#include <memory>
#include <utility>
#include <vector>

namespace gradsync::detail::remote {

/// Keeps users' deleters off the progress thread, since they may block in `cudaFree` or on Python's GIL. While a thread
/// has a `Disposal`, the owners wrapped by `foreign` that it drops are collected here for another thread to destroy.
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
