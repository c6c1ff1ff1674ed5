// The calls of NCCL that the project makes. One that is missing here fails to link.
#include <nccl.h>

#include <cstring>
#include <random>
#include <utility>

#include "tests/sim/communicator.hpp"
#include "tests/sim/memory.hpp"

namespace sim = gradsync::sim;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NCCL's names

namespace {

/// The operations between this thread's outermost ncclGroupStart and its ncclGroupEnd.
struct Group {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void(sim::Exchange&)>> calls{};
  ncclResult_t error = ncclSuccess;
};

thread_local Group group;

template <class Add>
ncclResult_t add_operation(ncclComm_t communicator, cudaStream_t stream, Add add) {
  ncclGroupStart();
  {
    const ncclComm::Call call(communicator);
    if (group.communicator == nullptr) group = {group.depth, communicator, stream};
    sim::count(communicator->device(), &sim::Counts::nccl_calls);
    if (sim::priority_of(stream) == 0) sim::count(communicator->device(), &sim::Counts::nccl_calls_without_priority);
    if (communicator != group.communicator || stream != group.stream) {
      sim::misuse("a group over several communicators or streams is not simulated");
    }
    group.error = communicator->admit();
    if (group.error == ncclSuccess) group.calls.emplace_back(add);
  }
  const ncclResult_t admitted = group.error;
  const ncclResult_t ended = ncclGroupEnd();
  return admitted != ncclSuccess ? admitted : ended;
}

template <class Body>
ncclResult_t when_ready(ncclComm_t communicator, Body body) {
  const ncclComm::Call call(communicator);
  const ncclResult_t state = communicator->admit();
  return state == ncclSuccess ? body() : state;
}

ncclResult_t answer(ncclComm_t communicator, int (ncclComm::*question)() const, int* value) {
  return when_ready(communicator, [&] {
    *value = (communicator->*question)();
    return ncclSuccess;
  });
}

std::size_t checked_bytes(const void* data, std::size_t count, ncclDataType_t type) {
  sim::require_registered(data, count * sim::width_of(type));
  return count * sim::width_of(type);
}

std::size_t for_all(ncclComm_t communicator, std::size_t count) {
  return count * static_cast<std::size_t>(communicator->size());
}

bool take_config(const ncclConfig_t* config) {
  if (config == nullptr) return true;
  if (config->maxCTAs > 0) sim::count(sim::current_device(), &sim::Counts::ctas_allowed, config->maxCTAs);
  return config->minCTAs <= config->maxCTAs;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = sim::nccl_version;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSystemError: return "unhandled system error";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInvalidArgument: return "invalid argument";
    default: return "simulated error";
  }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  for (char& byte : id->internal) byte = static_cast<char>(random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (rank < 0 || rank >= size || size > sim::Fabric::kMostRanks || !take_config(config)) return ncclInvalidArgument;
  std::uint64_t number = 0;
  std::memcpy(&number, id.internal, sizeof(number));
  *communicator = new ncclComm(number, rank, size, sim::current_device(), config == nullptr || config->blocking != 0);
  return (*communicator)->connect();
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* part, ncclConfig_t* config) {
  if (!take_config(config)) return ncclInvalidArgument;
  const bool blocking = config == nullptr ? parent->blocking() : config->blocking != 0;
  return when_ready(parent, [&] { return parent->split(color, key, blocking, part); });
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  return answer(communicator, &ncclComm::rank, rank);
}
ncclResult_t ncclCommCount(ncclComm_t communicator, int* size) { return answer(communicator, &ncclComm::size, size); }
ncclResult_t ncclCommCuDevice(ncclComm_t communicator, int* device) {
  return answer(communicator, &ncclComm::device, device);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  const ncclComm::Call call(communicator);
  *state = communicator->poll();
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** data, std::size_t size_bytes) {
  return cudaMalloc(data, size_bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* data) {
  sim::release(data, false);
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t communicator, void* data, std::size_t size_bytes, ncclWindow_t* window,
                                    int /*flags*/) {
  sim::require_registered(data, size_bytes);
  return when_ready(communicator, [&] { return communicator->register_window(data, window); });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t communicator, ncclWindow_t window) {
  sim::require_registered(window, 1);
  return when_ready(communicator, [&] {
    sim::count(communicator->device(), &sim::Counts::windows, -1);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  return when_ready(communicator, [&] { return communicator->finalize(); });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  const ncclResult_t status = when_ready(communicator, [&] {
    communicator->close();
    return ncclSuccess;
  });
  if (status == ncclSuccess) delete communicator;
  return status;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  {
    const ncclComm::Call call(communicator);
    communicator->abort();
  }
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.calls.empty() || ended.error != ncclSuccess) return ended.error;
  const ncclComm::Call call(ended.communicator);
  return ended.communicator->launch(ended.calls, ended.stream);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t communicator, cudaStream_t stream) {
  checked_bytes(from, count, type);
  checked_bytes(to, count, type);
  if (op == ncclAvg) sim::count(communicator->device(), &sim::Counts::nccl_averages);
  return add_operation(communicator, stream, [=](sim::Exchange& e) { e.all_reduce(from, to, count, type, op); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t communicator, cudaStream_t stream) {
  checked_bytes(from, for_all(communicator, count), type);
  checked_bytes(to, count, type);
  return add_operation(communicator, stream, [=](sim::Exchange& e) { e.reduce_scatter(from, to, count, type, op); });
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  checked_bytes(to, for_all(communicator, count), type);
  return add_operation(communicator, stream,
                       [=](sim::Exchange& e) { e.all_gather(from, to, checked_bytes(from, count, type)); });
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return add_operation(communicator, stream,
                       [=](sim::Exchange& e) { e.broadcast(from, to, checked_bytes(to, count, type), root); });
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return add_operation(communicator, stream,
                       [=](sim::Exchange& e) { e.send(from, checked_bytes(from, count, type), peer); });
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return add_operation(communicator, stream,
                       [=](sim::Exchange& e) { e.receive(to, checked_bytes(to, count, type), peer); });
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
