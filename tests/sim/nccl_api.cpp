// Implements the NCCL calls that gradsync makes, including NCCL's groups and the version in which each call appeared. A
// group that spans several communicators or streams is not modelled, and ends the process. A new NCCL call is
// reported as missing until it is added here.
#include <nccl.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "tests/sim/capture.hpp"
#include "tests/sim/communicator.hpp"
#include "tests/sim/memory.hpp"

namespace sim = gradsync::sim;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): NCCL's names

namespace {

using Kind = sim::Operation::Kind;

constexpr const char* kFreedWhileInUse = "a communicator was freed while a thread was inside NCCL on it";

/// The calls between this thread's outermost ncclGroupStart and its ncclGroupEnd.
struct Group {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  ncclComm::Operations operations{};
  ncclComm_t created = nullptr;
  std::vector<ncclComm_t> aborted{};
  ncclResult_t error = ncclSuccess;
};

thread_local Group group;

void require_version(int oldest, const char* function) {
  if (sim::library::version() >= oldest) return;
  sim::misuse((std::string(function) + " was called, which this version of NCCL does not have").c_str());
}

ncclResult_t add_operation(ncclComm_t communicator, cudaStream_t stream, const sim::Operation& operation) {
  ncclGroupStart();
  {
    const ncclComm::Call call(communicator);
    if (group.communicator == nullptr) {
      group.communicator = communicator;
      group.stream = stream;
    }
    if (communicator != group.communicator || stream != group.stream) {
      sim::misuse("a group over several communicators or streams is not simulated");
    }
    if (group.error == ncclSuccess) group.error = communicator->admit();
    if (operation.peer < 0 || operation.peer >= communicator->size()) group.error = ncclInvalidArgument;
    if (group.error == ncclSuccess) group.operations.push_back(operation);
  }
  const ncclResult_t admitted = group.error;
  const ncclResult_t ended = ncclGroupEnd();
  return admitted != ncclSuccess ? admitted : ended;
}

void count_calls(const Group& ended) {
  const int device = ended.communicator->device();
  const auto calls = std::ssize(ended.operations);
  sim::count(device, &sim::Counts::nccl_calls, calls);
  sim::count(device, &sim::Counts::nccl_averages, std::ranges::count(ended.operations, ncclAvg, &sim::Operation::op));
  if (sim::priority_of(ended.stream) == 0) sim::count(device, &sim::Counts::nccl_calls_without_priority, calls);
}

void free_aborted(ncclComm_t communicator) {
  {
    const ncclComm::Call call(communicator, kFreedWhileInUse);
    communicator->finish_abort();
  }
  delete communicator;
}

/// Ends an NCCL group. If it is the outermost one and contains operations, calls `run` with it.
template <class Run>
ncclResult_t end_group(Run run) {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (std::ranges::count(std::array{ended.created != nullptr, !ended.aborted.empty(), !ended.operations.empty()},
                         true) > 1) {
    sim::misuse("a group that mixes creating, launching and aborting is not simulated");
  }
  if (ended.created != nullptr) {
    const ncclComm::Call call(ended.created);
    return ended.created->finish_init();
  }
  std::ranges::for_each(ended.aborted, free_aborted);
  if (ended.operations.empty() || ended.error != ncclSuccess) return ended.error;
  const ncclComm::Call call(ended.communicator);
  return run(ended);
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

bool take_config(const ncclConfig_t* config) {
  if (config == nullptr) return true;
  if (config->maxCTAs > 0) sim::count(sim::current_device(), &sim::Counts::ctas_allowed, config->maxCTAs);
  return sim::real_nccl() || config->minCTAs <= config->maxCTAs;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = sim::library::version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) { return sim::library::error_string(result); }

const char* ncclGetLastError(ncclComm_t /*communicator*/) {
  require_version(NCCL_VERSION(2, 13, 4), __func__);
  return sim::library::last_error();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return sim::library::get_unique_id(id); }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  require_version(NCCL_VERSION(2, 14, 3), __func__);
  if (rank < 0 || rank >= size || size > sim::Fabric::kMostRanks || !take_config(config)) return ncclInvalidArgument;
  const std::uint64_t number = std::hash<std::string_view>()({id.internal, sizeof(id.internal)});
  if (group.created != nullptr) sim::misuse("a group that creates several communicators is not simulated");
  ncclGroupStart();
  group.created = new ncclComm(sim::library::make_host_side(), number, rank, size, sim::current_device(),
                               config == nullptr || config->blocking != 0);
  group.created->begin_init(id, config);
  // As in NCCL, the handle is set before ncclGroupEnd blocks, so that another thread can abort the communicator.
  *communicator = group.created;
  return ncclGroupEnd();
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(communicator, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  require_version(NCCL_VERSION(2, 18, 1), __func__);
  if (!take_config(config)) return ncclInvalidArgument;
  return when_ready(parent, [&] { return parent->split(color, key, config, child); });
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
  require_version(NCCL_VERSION(2, 19, 1), __func__);
  return sim::admit_unsafe_call() == cudaSuccess ? sim::library::allocate(data, size_bytes) : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* data) {
  require_version(NCCL_VERSION(2, 19, 1), __func__);
  return sim::library::release(data);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t communicator, void* data, std::size_t size_bytes, ncclWindow_t* window,
                                    int flags) {
  require_version(NCCL_VERSION(2, 27, 0), __func__);
  sim::require_registered(data, size_bytes);
  return when_ready(communicator, [&] { return communicator->register_window(data, size_bytes, window, flags); });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t communicator, ncclWindow_t window) {
  require_version(NCCL_VERSION(2, 27, 0), __func__);
  return when_ready(communicator, [&] { return communicator->deregister_window(window); });
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  require_version(NCCL_VERSION(2, 14, 3), __func__);
  return when_ready(communicator, [&] { return communicator->finalize(); });
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  const ncclResult_t status = when_ready(communicator, [&] { return communicator->destroy(); });
  if (status == ncclSuccess) delete communicator;
  return status;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  if (communicator == nullptr) return ncclSuccess;
  communicator->set_abort_flag();
  if (group.depth > 0 && sim::abort_has_two_steps()) {
    group.aborted.push_back(communicator);
  } else {
    free_aborted(communicator);
  }
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return end_group([](Group& ended) {
    count_calls(ended);
    return ended.communicator->launch(std::move(ended.operations), ended.stream);
  });
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* info) {
  require_version(NCCL_VERSION(2, 22, 0), __func__);
  if (info == nullptr) sim::misuse("ncclGroupSimulateEnd launches its group if it is given no ncclSimInfo_t");
  return end_group([&](Group& ended) { return ended.communicator->simulate(ended.operations, ended.stream, info); });
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t communicator, cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::all_reduce, from, to, count, type, op});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t communicator, cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::reduce_scatter, from, to, count, type, op});
}

ncclResult_t ncclReduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t communicator, cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::reduce, from, to, count, type, op, root});
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::all_gather, from, to, count, type});
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::broadcast, from, to, count, type, ncclSum, root});
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::send, from, nullptr, count, type, ncclSum, peer});
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return add_operation(communicator, stream, {Kind::receive, nullptr, to, count, type, ncclSum, peer});
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
