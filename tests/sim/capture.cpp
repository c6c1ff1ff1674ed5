#include "tests/sim/capture.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "tests/sim/state.hpp"

namespace gradsync::sim {

struct Graph {
  struct Node {
    Step step;
    std::set<std::size_t> after;
    bool polled = false;
  };

  unsigned long long id = 0;
  cudaStream_t origin = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  cudaGraph_t handle = nullptr;
  bool invalidated = false;
  bool ended = false;
  std::vector<Node> nodes{};
};

namespace {

using Retained = std::vector<std::shared_ptr<void>>;

std::mutex capture_mutex;
thread_local cudaStreamCaptureMode own_mode = cudaStreamCaptureModeGlobal;

/// Maps each stream that is being captured to the nodes on which its next node will depend.
std::map<cudaStream_t, CapturedPoint>& captured_streams() {
  static auto* const streams = new std::map<cudaStream_t, CapturedPoint>;
  return *streams;
}

bool all_joined(const Graph& graph, std::set<std::size_t> reached) {
  for (std::size_t node = graph.nodes.size(); node-- > 0;) {
    if (!reached.contains(node)) return false;
    reached.insert(graph.nodes[node].after.begin(), graph.nodes[node].after.end());
  }
  return true;
}

}  // namespace
}  // namespace gradsync::sim

namespace sim = gradsync::sim;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): CUDA's names

struct CUgraph_st {
  std::shared_ptr<sim::Graph> graph;
  sim::Retained retained{};
};
struct CUgraphExec_st : CUgraph_st {};
struct CUuserObject_st {
  std::shared_ptr<void> object;
};

bool sim::capture(cudaStream_t stream, const Step& step, std::shared_ptr<void> retained) {
  const std::lock_guard lock(capture_mutex);
  const auto found = captured_streams().find(stream);
  if (found == captured_streams().end()) return false;
  auto& [graph, last] = found->second;
  graph->nodes.push_back({step, last});
  graph->handle->retained.push_back(std::move(retained));
  last = {graph->nodes.size() - 1};
  return true;
}

void sim::submit(cudaStream_t stream, const Step& step) {
  if (!capture(stream, step)) enqueue(stream, step);
}

void sim::submit_polled(cudaStream_t stream, const Step& step) {
  if (!capture(stream, step)) return hurry_soon(enqueue(stream, step));
  const std::lock_guard lock(capture_mutex);
  const auto& [graph, last] = captured_streams().at(stream);
  graph->nodes.at(*last.begin()).polled = true;
}

sim::CapturedPoint sim::captured_end_of(cudaStream_t stream) {
  const std::lock_guard lock(capture_mutex);
  const auto found = captured_streams().find(stream);
  return found == captured_streams().end() ? CapturedPoint() : found->second;
}

cudaError_t sim::wait_in_capture(cudaStream_t stream, const CapturedPoint& point) {
  const std::lock_guard lock(capture_mutex);
  const auto found = captured_streams().find(stream);
  if (found != captured_streams().end() && found->second.graph != point.graph) {
    found->second.graph->invalidated = true;
    return point.graph ? cudaErrorStreamCaptureMerge : cudaErrorStreamCaptureIsolation;
  }
  if (point.graph->ended) return cudaErrorInvalidValue;
  if (stream == nullptr) {
    point.graph->invalidated = true;
    return cudaErrorStreamCaptureImplicit;
  }
  CapturedPoint& joined = captured_streams()[stream];
  joined.graph = point.graph;
  joined.nodes.insert(point.nodes.begin(), point.nodes.end());
  return cudaSuccess;
}

cudaError_t sim::reject_query(const CapturedPoint& point, cudaError_t error) {
  const std::lock_guard lock(capture_mutex);
  point.graph->invalidated = true;
  return error;
}

cudaError_t sim::admit_unsafe_call() {
  enter_driver();
  const std::lock_guard lock(capture_mutex);
  for (const auto& [stream, point] : captured_streams()) {
    Graph& graph = *point.graph;
    const bool forbidden = graph.thread == std::this_thread::get_id()
                               ? own_mode != cudaStreamCaptureModeRelaxed && graph.mode != cudaStreamCaptureModeRelaxed
                               : own_mode == cudaStreamCaptureModeGlobal && graph.mode == cudaStreamCaptureModeGlobal;
    if (!forbidden) continue;
    graph.invalidated = true;
    return cudaErrorStreamCaptureUnsupported;
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(sim::own_mode, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const std::lock_guard lock(sim::capture_mutex);
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  if (sim::captured_streams().contains(stream)) return cudaErrorIllegalState;
  static unsigned long long captures = 0;
  const auto graph = std::make_shared<sim::Graph>(++captures, stream, mode);
  graph->handle = new CUgraph_st{graph};
  sim::captured_streams()[stream] = {graph};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* handle) {
  const sim::CapturedPoint end = sim::captured_end_of(stream);
  *handle = nullptr;
  if (!end.graph) return cudaErrorIllegalState;
  if (end.graph->origin != stream) return cudaErrorStreamCaptureUnmatched;
  std::unique_ptr<CUgraph_st> made(end.graph->handle);
  const std::lock_guard lock(sim::capture_mutex);
  std::erase_if(sim::captured_streams(), [&](const auto& entry) { return entry.second.graph == end.graph; });
  end.graph->ended = true;
  if (end.graph->invalidated) return cudaErrorStreamCaptureInvalidated;
  if (!sim::all_joined(*end.graph, end.nodes)) return cudaErrorStreamCaptureUnjoined;
  *handle = made.release();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* handle, const cudaGraphNode_t** /*nodes*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     std::size_t* /*node_count*/) {
  sim::enter_driver();
  const auto graph = sim::captured_end_of(stream).graph;
  *status = cudaStreamCaptureStatusNone;
  if (!graph) return cudaSuccess;
  const std::lock_guard lock(sim::capture_mutex);
  *status = graph->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id != nullptr) *id = graph->id;
  if (handle != nullptr) *handle = graph->handle;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy, unsigned references,
                                 unsigned /*flags*/) {
  if (references != 1) sim::misuse("a user object with several references is not simulated");
  *object = new CUuserObject_st{{data, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned /*count*/, unsigned flags) {
  if (flags != cudaGraphUserObjectMove) sim::misuse("a user object that is not moved is not simulated");
  graph->retained.push_back(std::move(object->object));
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// Each node gets a stream of its own, so that nothing orders the nodes but the graph's edges.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const sim::Point start = sim::end_of(stream);
  std::vector<sim::Point> ends;
  for (const sim::Graph::Node& node : executable->graph->nodes) {
    cudaStream_t own = sim::create_stream(false);
    std::vector<sim::Point> after{start};
    for (const std::size_t before : node.after) after.push_back(ends[before]);
    ends.push_back(sim::enqueue_after_all(own, node.step, std::move(after)));
    if (node.polled) sim::hurry_soon(ends.back());
    sim::destroy_stream(own);
  }
  sim::enqueue_after_all(stream, [retained = executable->retained] { return true; }, std::move(ends));
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
