// The integration guide's example: one training step on GPUs by hand-written NCCL calls, then with gradsync, then as a
// CUDA graph. Run it with `mpirun -n 2`. It exits with 77 unless each rank has a GPU.
#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <vector>

#include <gradsync/mpi.hpp>
#include <gradsync/reducer.hpp>

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void check(ncclResult_t status) {
  if (status != ncclSuccess) throw std::runtime_error(ncclGetErrorString(status));
}

/// A toy model with copies and a host function in place of kernels. Backward writes rank + 1 to every element, and
/// `update` saves the gradient that it is given.
struct Layer {
  Layer(const char* its_name, std::size_t its_count, int rank) : name(its_name), count(its_count) {
    for (void** array : {&weight, &gradient, &source}) check(cudaMalloc(array, count * sizeof(float)));
    check(cudaHostAlloc(reinterpret_cast<void**>(&inputs), (count + 1) * sizeof(float), cudaHostAllocDefault));
    inputs[count] = 0;
    const std::vector<float> values(count, static_cast<float>(rank + 1));
    check(cudaMemcpyAsync(source, values.data(), count * sizeof(float), cudaMemcpyDefault, nullptr));
    check(cudaDeviceSynchronize());
  }
  ~Layer() {
    for (void* array : {weight, gradient, source}) cudaFree(array);
    cudaFreeHost(inputs);
  }
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  void backward(cudaStream_t stream) const {
    check(cudaMemcpyAsync(gradient, source, count * sizeof(float), cudaMemcpyDefault, stream));
  }
  /// Does nothing if `*skip`, on the device, is set by the time that the stream gets here.
  void update(cudaStream_t stream, const float* skip = nullptr) {
    check(cudaMemcpyAsync(inputs, gradient, count * sizeof(float), cudaMemcpyDefault, stream));
    if (skip != nullptr) check(cudaMemcpyAsync(inputs + count, skip, sizeof(float), cudaMemcpyDefault, stream));
    const auto kernel = [](void* self) {
      Layer& layer = *static_cast<Layer*>(self);
      if (layer.inputs[layer.count] == 0) layer.applied.assign(layer.inputs, layer.inputs + layer.count);
    };
    check(cudaLaunchHostFunc(stream, kernel, this));
  }

  const char* name;
  std::size_t count;
  void* weight = nullptr;
  void* gradient = nullptr;
  void* source = nullptr;
  /// The gradient and then the skip flag, in pinned memory.
  float* inputs = nullptr;
  std::vector<float> applied;
};

using Layers = std::array<Layer, 3>;

void expect_means(const char* how, Layers& layers, cudaStream_t stream, int ranks) {
  check(cudaStreamSynchronize(stream));
  for (Layer& layer : layers) {
    const auto is_mean = [&](float value) { return std::fabs(value - ((ranks + 1) / 2.0)) < 1e-5; };
    if (layer.applied.empty() || !std::ranges::all_of(layer.applied, is_mean))
      throw std::runtime_error(std::string(how) + ": a mean is wrong");
    layer.applied.clear();
  }
  std::printf("%s: right\n", how);
}

void step_by_hand(Layers& layers, ncclComm_t communicator, cudaStream_t stream) {
  cudaStream_t side = nullptr;
  cudaEvent_t event = nullptr;
  check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));

  for (std::size_t id = layers.size(); id-- > 0;) {
    const Layer& layer = layers[id];
    layer.backward(stream);
    check(cudaEventRecord(event, stream));
    check(cudaStreamWaitEvent(side, event));
    check(ncclAllReduce(layer.gradient, layer.gradient, layer.count, ncclFloat, ncclAvg, communicator, side));
  }
  check(cudaEventRecord(event, side));
  check(cudaStreamWaitEvent(stream, event));
  for (Layer& layer : layers) layer.update(stream);

  check(cudaStreamSynchronize(stream));
  check(cudaEventDestroy(event));
  check(cudaStreamDestroy(side));
}

void steps_with_gradsync(Layers& layers, int gpu, cudaStream_t stream) {
  const auto group = gradsync::make_nccl_group(MPI_COMM_WORLD, {.device = gpu});
  const gradsync::StreamGuard guard(group.device(), gradsync::Stream(stream));

  std::vector<gradsync::Parameter> parameters;
  std::vector<gradsync::Buffer> weights;
  for (const Layer& layer : layers) {
    const gradsync::Gradient gradient{layer.gradient, layer.count, gradsync::DType::f32, group.device()};
    parameters.push_back({.name = layer.name, .shape = {static_cast<std::int64_t>(layer.count)}, .gradient = gradient});
    weights.push_back({layer.weight, layer.count, gradsync::DType::f32, group.device()});
  }
  gradsync::Reducer reducer(group, parameters, {.storage = gradsync::Storage::inplace});
  const auto* skip = static_cast<const float*>(reducer.skip_flag().data());
  group.broadcast(weights, 0).wait();  // all ranks start from rank 0's weights

  const auto train_step = [&] {
    reducer.begin();
    for (std::size_t id = layers.size(); id-- > 0;) {
      layers[id].backward(stream);
      reducer.mark_ready(id);
    }
    reducer.finish();  // `stream` now waits for the means; the host does not
    for (Layer& layer : layers) layer.update(stream, skip);
  };
  train_step();
  expect_means("with gradsync", layers, stream, group.size());
  train_step();
  expect_means("with the final plan", layers, stream, group.size());

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  train_step();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority));
  for (int step = 0; step < 10; ++step) check(cudaGraphLaunch(executable, stream));
  check(cudaStreamSynchronize(stream));
  group.check();                            // before the results are trusted
  check(cudaGraphExecDestroy(executable));  // both before the Reducer
  check(cudaGraphDestroy(graph));
  expect_means("as a graph", layers, stream, group.size());
}

void run(int rank, int ranks) {
  check(cudaSetDevice(rank));
  Layers layers{{{"embedding", 300'000, rank}, {"block", 1000, rank}, {"head", 7, rank}}};
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));

  ncclUniqueId id{};
  ncclComm_t communicator = nullptr;
  if (rank == 0) check(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
  check(ncclCommInitRankConfig(&communicator, ranks, id, rank, nullptr));
  step_by_hand(layers, communicator, stream);
  expect_means("by hand", layers, stream, ranks);
  check(ncclCommDestroy(communicator));

  steps_with_gradsync(layers, rank, stream);
  check(cudaStreamDestroy(stream));
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  int rank = 0;
  int ranks = 0;
  int gpus = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const bool enough = cudaGetDeviceCount(&gpus) == cudaSuccess && gpus >= ranks;
  try {
    if (enough) run(rank, ranks);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  MPI_Finalize();
  return enough ? 0 : 77;
}
