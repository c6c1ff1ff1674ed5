#include "comm/nccl/graphs.hpp"

namespace gradsync::detail::nccl {

Graphs::Graphs(const Context& context, Communicator& communicator, const Tuning& tuning)
    : launcher_(context, communicator, tuning, true),
      pulse_(cuda::allocate_pinned(2 * sizeof(std::uint64_t), context.device, context.timeout)) {}

void Graphs::follow(Stream stream) {
  event_.record(stream);
  event_.hold_back(launcher_.stream());
}

void Graphs::launch(const Operation& operation, bool sums_only, const Wait& wait) {
  const auto beat = [&](int counter) {
    cuda::check(kernels::tick(static_cast<std::uint64_t*>(pulse_.get()) + counter, cuda::native(launcher_.stream())),
                "the tick kernel");
  };
  leave_token_in_graph();
  const bool may_hang = !is_local(operation.kind);
  if (may_hang) beat(0);
  launcher_.launch(operation, sums_only, wait);
  if (may_hang) beat(1);
}

void Graphs::hold_back(Stream stream) {
  event_.record(launcher_.stream());
  event_.hold_back(stream);
}

// CUDA destroys a user object once the graph, its executable copies and their launches are all gone.
void Graphs::leave_token_in_graph() {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  cuda::check(cudaStreamGetCaptureInfo(cuda::native(launcher_.stream()), &status, &capture, &graph),
              "cudaStreamGetCaptureInfo");
  if (status != cudaStreamCaptureStatusActive)
    throw std::runtime_error("the capture of the CUDA graph has ended or failed");
  if (any_alive() && *token_ == capture) return;
  *token_ = capture;

  using Token = decltype(token_);
  auto copy = std::make_unique<Token>(token_);
  cudaUserObject_t object = nullptr;
  const auto destroy = [](void* token) { delete static_cast<Token*>(token); };
  cuda::check(cudaUserObjectCreate(&object, copy.get(), destroy, 1, cudaUserObjectNoDestructorSync),
              "cudaUserObjectCreate");
  std::ignore = copy.release();
  cuda::check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "cudaGraphRetainUserObject");
}

}  // namespace gradsync::detail::nccl
