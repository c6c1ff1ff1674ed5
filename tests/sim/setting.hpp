#pragma once

#include <atomic>

namespace gradsync::sim {

/// Changes one of the simulator's settings in sim.hpp until the end of the scope.
template <class T>
class Setting {
 public:
  Setting(std::atomic<T>& control, T value) : control_(control), before_(control.exchange(value)) {}
  ~Setting() { control_ = before_; }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  std::atomic<T>& control_;
  T before_;
};

}  // namespace gradsync::sim
