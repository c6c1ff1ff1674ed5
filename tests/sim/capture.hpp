// Models stream capture and CUDA graphs. A call that CUDA forbids during a capture returns CUDA's error and invalidates
// the capture. A graph can be captured, instantiated and launched, but not built node by node or updated.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <set>

#include "tests/sim/scheduler.hpp"

namespace gradsync::sim {

struct Graph;

/// A position in a capture, such as an event records: the graph, and the nodes that work after it depends on.
struct CapturedPoint {
  std::shared_ptr<Graph> graph{};
  std::set<std::size_t> nodes{};
};

/// If `stream` is being captured, adds `step` to its graph and returns true. Each launch runs a fresh copy of `step`.
/// The graph keeps `retained` alive until the graph is destroyed and its launches have finished.
bool capture(cudaStream_t stream, const Step& step, std::shared_ptr<void> retained = nullptr);
/// Adds `step` to the graph if `stream` is being captured, and otherwise enqueues it.
void submit(cudaStream_t stream, const Step& step);
/// Like `submit`, for a step whose result the host polls in memory. See `hurry_soon`.
void submit_polled(cudaStream_t stream, const Step& step);

/// Returns the stream's current position in its capture. `graph` is null if the stream is not being captured.
CapturedPoint captured_end_of(cudaStream_t stream);
/// Implements cudaStreamWaitEvent where the stream, the event or both belong to a capture.
cudaError_t wait_in_capture(cudaStream_t stream, const CapturedPoint& point);
/// Invalidates the capture and returns `error`. CUDA does so when the host queries or waits for captured work.
cudaError_t reject_query(const CapturedPoint& point, cudaError_t error);
/// Returns an error if a capture forbids this thread to allocate, free, query or synchronise, and invalidates that
/// capture.
cudaError_t admit_unsafe_call();

}  // namespace gradsync::sim
