#pragma once

#include <cuda_runtime_api.h>

#include "comm/device/cuda/runtime.hpp"

namespace gradsync::test {

/// Captures the work that `body` enqueues on `stream` as a CUDA graph, in the strictest capture mode (global).
class CapturedGraph {
 public:
  template <class Body>
  CapturedGraph(Stream stream, Body body) : stream_(detail::cuda::native(stream)) {
    using detail::cuda::check;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "cudaStreamBeginCapture");
    cudaGraph_t graph = nullptr;
    try {
      body();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph), "cudaStreamEndCapture");
    check(cudaGraphInstantiate(&executable_, graph, 0), "cudaGraphInstantiate");
    cudaGraphDestroy(graph);
  }
  ~CapturedGraph() { cudaGraphExecDestroy(executable_); }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;

  void launch() const { detail::cuda::check(cudaGraphLaunch(executable_, stream_), "cudaGraphLaunch"); }

 private:
  cudaStream_t stream_;
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace gradsync::test
