#pragma once

#include <cstdint>
#include <memory>

#include "comm/nccl/launcher.hpp"

namespace gradsync::detail::nccl {

/// A group's operations in CUDA graphs. They have a stream and scratch memory of their own, so a capture disturbs
/// nothing that is running. A replay makes no call to the library, so each operation shows its progress by a *pulse*:
/// two counters in pinned memory, of the operations that have begun and that have ended. One thread may use this at a
/// time.
class Graphs {
 public:
  /// On the current device.
  Graphs(const Context& context, Communicator& communicator, const Tuning& tuning);

  [[nodiscard]] const std::shared_ptr<void>& pulse() const { return pulse_; }

  /// Joins the capture of `stream`.
  void follow(Stream stream);
  void launch(const Operation& operation, bool sums_only, const Wait& wait);
  /// Lets the capture of `stream` go on after the operations so far.
  void hold_back(Stream stream);

  /// Whether a graph that has any of the operations still exists.
  [[nodiscard]] bool any_alive() const { return token_.use_count() > 1; }

 private:
  void leave_token_in_graph();

  Launcher launcher_;
  cuda::Event event_;
  std::shared_ptr<void> pulse_;
  /// Each graph owns a copy. The value is the last capture that was given one.
  std::shared_ptr<unsigned long long> token_ = std::make_shared<unsigned long long>(0);
};

}  // namespace gradsync::detail::nccl
