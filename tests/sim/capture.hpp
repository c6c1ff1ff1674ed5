// Stream capture and graphs, with CUDA's rules. Breaking one returns CUDA's error and invalidates the capture.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <set>

#include "tests/sim/scheduler.hpp"

namespace gradsync::sim {

struct Graph;

/// What an event recorded in a capture stands for.
struct CapturedPoint {
  std::shared_ptr<Graph> graph{};
  std::set<std::size_t> nodes{};
};

/// If `stream` is being captured, adds `step` to its graph and returns true. Each launch runs a fresh copy of `step`,
/// and the graph keeps `retained` until it and its launches are gone.
bool capture(cudaStream_t stream, const Step& step, std::shared_ptr<void> retained = nullptr);
/// Captures `step`, or else enqueues it.
void submit(cudaStream_t stream, const Step& step);
/// The same for a step whose effect the host polls in memory. See `hurry_soon`.
void submit_polled(cudaStream_t stream, const Step& step);

/// Without a graph unless `stream` is being captured.
CapturedPoint captured_end_of(cudaStream_t stream);
/// For a wait in which the stream, the event or both belong to a capture.
cudaError_t wait_in_capture(cudaStream_t stream, const CapturedPoint& point);
/// For a host that asks after something which was only captured.
cudaError_t reject_query(const CapturedPoint& point, cudaError_t error);
/// For calls that allocate, free, query or wait, which a capture may forbid to this thread.
cudaError_t admit_unsafe_call();

}  // namespace gradsync::sim
