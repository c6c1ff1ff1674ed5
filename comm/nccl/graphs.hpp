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
         const std::shared_ptr<void>& signals, const Tuning& tuning)
      : launcher_(context, communicator, signals, tuning, true),
        signals_(static_cast<kernels::Signals*>(signals.get())) {}

  /// Makes this object's stream join the capture that is running on `stream`.
  void wait_stream(Stream stream) { launcher_.wait_stream(stream); }

  void launch(const Operation& operation, const Launcher::Options& options, const Wait& wait) {
    const auto tick = [&](std::uint64_t& counter) {
      cuda::check(kernels::tick(&counter, cuda::native(launcher_.stream())), "the tick kernel");
    };
    leave_marker_in_graph();
    const bool may_hang = !operation.is<op::Compute>();
    if (may_hang) tick(signals_->started_in_graphs);
    launcher_.launch(operation, options, wait);
    if (may_hang) tick(signals_->ended_in_graphs);
  }

  /// Makes the capturing `stream` wait for the operations launched so far.
  void make_stream_wait(Stream stream) {
    event_.record(launcher_.stream());
    event_.make_stream_wait(stream);
  }

  /// Whether a graph that has any of the operations still exists.
  [[nodiscard]] bool any_alive() const { return marker_.use_count() > 1; }

 private:
  // CUDA destroys a user object once the graph, its executable copies and their launches are all gone.
  void leave_marker_in_graph() {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture = 0;
    cudaGraph_t graph = nullptr;
    cuda::check(cudaStreamGetCaptureInfo(cuda::native(launcher_.stream()), &status, &capture, &graph),
                "cudaStreamGetCaptureInfo");
    if (status != cudaStreamCaptureStatusActive)
      throw std::runtime_error("the capture of the CUDA graph has ended or failed");
    if (any_alive() && *marker_ == capture) return;
    *marker_ = capture;

    using Marker = decltype(marker_);
    auto copy = std::make_unique<Marker>(marker_);
    cudaUserObject_t object = nullptr;
    const auto destroy = [](void* marker) { delete static_cast<Marker*>(marker); };
    cuda::check(cudaUserObjectCreate(&object, copy.get(), destroy, 1, cudaUserObjectNoDestructorSync),
                "cudaUserObjectCreate");
    std::ignore = copy.release();
    cuda::check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "cudaGraphRetainUserObject");
  }

  Launcher launcher_;
  cuda::Event event_;
  /// `launcher_` keeps this memory alive.
  kernels::Signals* signals_;
  /// Each graph owns a copy of this pointer, so its use count shows live graphs. It holds the id of the last capture.
  std::shared_ptr<unsigned long long> marker_ = std::make_shared<unsigned long long>(0);
};

}  // namespace gradsync::detail::nccl
