#include "comm/nccl/graphs.hpp"

namespace gradsync::detail::nccl {

Graphs::Graphs(const Context& context, const std::shared_ptr<Communicator>& communicator,
               const std::shared_ptr<void>& signals, const Tuning& tuning)
    : launcher_(context, communicator, signals, tuning, true),
      signals_(static_cast<kernels::Signals*>(signals.get())) {}

void Graphs::launch(const Operation& operation, const Launcher::Options& options, const Wait& wait) {
  const auto tick = [&](std::uint64_t& counter) {
    cuda::check(kernels::tick(&counter, cuda::native(launcher_.stream())), "the tick kernel");
  };
  leave_marker_in_graph();
  const bool may_hang = !operation.is<op::Compute>();
  if (may_hang) tick(signals_->started_in_graphs);
  launcher_.launch(operation, options, wait);
  if (may_hang) tick(signals_->ended_in_graphs);
}

void Graphs::make_stream_wait(Stream stream) {
  event_.record(launcher_.stream());
  event_.make_stream_wait(stream);
}

// CUDA destroys a user object once the graph, its executable copies and their launches are all gone.
void Graphs::leave_marker_in_graph() {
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

}  // namespace gradsync::detail::nccl
