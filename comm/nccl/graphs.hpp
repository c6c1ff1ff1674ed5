#pragma once

#include <memory>

#include "comm/nccl/launcher.hpp"

namespace gradsync::detail::nccl {

/// Captures the operations of a group or Reducer into CUDA graphs. It has its own streams and scratch memory, so a
/// capture disturbs nothing that is running. A replay never calls the library, so kernels before and after each
/// operation count it in the `Signals`, where the watchdog can see a hang. One thread may use this at a time.
class Graphs {
 public:
  /// Uses the current device.
  Graphs(const Context& context, const std::shared_ptr<Communicator>& communicator,
         const std::shared_ptr<void>& signals, const Tuning& tuning);

  /// Makes this object's stream join the capture that is running on `stream`.
  void wait_stream(Stream stream) { launcher_.wait_stream(stream); }
  void launch(const Operation& operation, const Launcher::Options& options, const Wait& wait);
  /// Makes the capturing `stream` wait for the operations launched so far.
  void make_stream_wait(Stream stream);

  /// Whether a graph that has any of the operations still exists.
  [[nodiscard]] bool any_alive() const { return marker_.use_count() > 1; }

 private:
  void leave_marker_in_graph();

  Launcher launcher_;
  cuda::Event event_;
  /// `launcher_` keeps this memory alive.
  kernels::Signals* signals_;
  /// Each graph owns a copy of this pointer, so its use count shows live graphs. It holds the id of the last capture.
  std::shared_ptr<unsigned long long> marker_ = std::make_shared<unsigned long long>(0);
};

}  // namespace gradsync::detail::nccl
