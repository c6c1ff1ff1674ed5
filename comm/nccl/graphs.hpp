#pragma once

#include <cstdint>
#include <memory>

#include "comm/nccl/launcher.hpp"

namespace gradsync::detail::nccl {

/// The operations of a group, or of one of its Reducers, in CUDA graphs. They have streams and scratch memory of their
/// own, so a capture disturbs nothing that is running. A replay makes no call to the library, so a kernel at each end
/// of an operation counts it in the `Signals`. One thread may use this at a time.
class Graphs {
 public:
  /// On the current device.
  Graphs(const Context& context, const std::shared_ptr<Communicator>& communicator,
         const std::shared_ptr<void>& signals, const Tuning& tuning);

  /// Joins the capture of `stream`.
  void wait_stream(Stream stream) { launcher_.wait_stream(stream); }
  void launch(const Operation& operation, const Launcher::Options& options, const Wait& wait);
  /// Lets the capture of `stream` go on after the operations so far.
  void make_stream_wait(Stream stream);

  /// Whether a graph that has any of the operations still exists.
  [[nodiscard]] bool any_alive() const { return marker_.use_count() > 1; }

 private:
  void leave_marker_in_graph();

  Launcher launcher_;
  cuda::Event event_;
  /// The launcher keeps them alive.
  kernels::Signals* signals_;
  /// Each graph owns a copy. The value is the last capture that was given one.
  std::shared_ptr<unsigned long long> marker_ = std::make_shared<unsigned long long>(0);
};

}  // namespace gradsync::detail::nccl
