// Stubs that replace the CUDA runtime which is statically linked into NVIDIA's library. They model devices and memory,
// and count kernel launches. Streams and events are not modelled: they are only distinct handles, and are always
// complete.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdio>
#include <cstring>

#include "tests/sim/capture.hpp"
#include "tests/sim/real_nccl/allocations.hpp"
#include "tests/sim/real_nccl/simulated_host.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim::simulated_host {
namespace {

constexpr int kCudaVersion = 13000;

int device_attribute(int* value, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, kComputeCapabilityMajor);
    case cudaDevAttrMemoryPoolsSupported: return answer(value, 1);
    case cudaDevAttrMultiProcessorCount: return answer(value, 132);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, 227 << 10);
    default: return answer(value, 0);
  }
}

/// Fills only the start of the struct, whose layout is the same in CUDA 12 and 13.
int device_properties(cudaDeviceProp* properties, int device) {
  std::memset(properties, 0, offsetof(cudaDeviceProp, totalGlobalMem));
  properties->uuid.bytes[0] = static_cast<char>(device + 1);
  properties->totalGlobalMem = kGlobalMemoryBytes;
  return cudaSuccess;
}

int bus_id(char* text, int size, int device) {
  std::snprintf(text, static_cast<std::size_t>(size), "%s", pci_bus_id(device).c_str());
  return cudaSuccess;
}

int entry_point(const char* name, void** function, cudaDriverEntryPointQueryResult* result) {
  const Stub lacking(name, [] { return CUDA_ERROR_NOT_SUPPORTED; });
  *function = driver_function(name);
  if (*function == nullptr) *function = lacking.address;
  return answer(result, cudaDriverEntryPointSuccess);
}

void* device_function(std::string_view name) {
  using Query = cudaDriverEntryPointQueryResult;
  return look_up(name,
                 {
                     {"cudaGetDeviceCount", [](int* devices) { return answer(devices, kDevices); }},
                     {"cudaGetDevice", [](int* device) { return answer(device, current_device()); }},
                     {"cudaSetDevice", [](int device) { return answer(&current_device(), device); }},
                     {"cudaDriverGetVersion", [](int* version) { return answer(version, kCudaVersion); }},
                     {"cudaRuntimeGetVersion", [](int* version) { return answer(version, kCudaVersion); }},
                     {"cudaDeviceGetAttribute", device_attribute},
                     {"cudaGetDeviceProperties", device_properties},
                     {"cudaDeviceGetPCIBusId", bus_id},
                     {"cudaDeviceCanAccessPeer", [](int* can) { return answer(can, 1); }},
                     {"cudaDeviceEnablePeerAccess", succeed},
                     {"cudaDeviceSetLimit", succeed},
                     {"cudaDeviceSynchronize", succeed},
                     {"cudaDeviceGetStreamPriorityRange", cudaDeviceGetStreamPriorityRange},
                     {"cudaGetLastError", succeed},
                     {"cudaGetErrorString", [] { return kErrorText; }},
                     {"cudaGetDriverEntryPoint", [](const char* call, void** function, unsigned long long /*flags*/,
                                                    Query* result) { return entry_point(call, function, result); }},
                     {"cudaGetDriverEntryPointByVersion",
                      [](const char* call, void** function, unsigned /*version*/, unsigned long long /*flags*/,
                         Query* result) { return entry_point(call, function, result); }},
                 });
}

template <Memory kKind, bool kFromPool = false>
cudaError_t allocate_memory(void** data, std::size_t size_bytes) {
  return allocate_zeroed(data, size_bytes, kKind, kFromPool) ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t free_memory(void* data) { return free_allocation(data) ? cudaSuccess : cudaErrorInvalidValue; }

/// Skips large zero fills. NCCL clears all its buffers, but they are already zero, and touching them would use real
/// memory.
int set_memory(void* data, int value, std::size_t size_bytes) {
  if (value != 0 || size_bytes < (64U << 10)) std::memset(data, value, size_bytes);
  return cudaSuccess;
}

/// Skips copies into the program's buffers, which NCCL makes at world size 1. The simulator does those in stream order.
int copy_memory(void* to, const void* from, std::size_t size_bytes) {
  if (size_bytes > 0 && !block_of(to)) std::memmove(to, from, size_bytes);
  return cudaSuccess;
}

int pointer_attributes(cudaPointerAttributes* attributes, void* data) {
  const std::optional<Mapping> mapping = find_mapping(data);
  attributes->type = cudaMemoryTypeUnregistered;
  if (mapping) attributes->type = mapping->kind == Memory::device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  attributes->device = mapping ? mapping->device : cudaInvalidDeviceId;
  attributes->devicePointer = mapping ? data : nullptr;
  attributes->hostPointer = attributes->type == cudaMemoryTypeDevice ? nullptr : data;
  return cudaSuccess;
}

/// Returns a unique handle for a stream, event, memory pool or graph node. No state stands behind it.
int make_handle(std::uintptr_t* handle) {
  static std::atomic<std::uintptr_t> next = 0x101;
  return answer(handle, next += 2);
}

void* memory_function(std::string_view name) {
  return look_up(name, {
                           {"cudaMalloc", allocate_memory<Memory::device>},
                           {"cudaHostAlloc", allocate_memory<Memory::pinned>},
                           {"cudaMallocAsync", allocate_memory<Memory::device, true>},
                           {"cudaMallocFromPoolAsync", allocate_memory<Memory::device, true>},
                           {"cudaFree", free_memory},
                           {"cudaFreeHost", free_memory},
                           {"cudaFreeAsync", free_memory},
                           {"cudaMemPoolCreate", make_handle},
                           {"cudaMemPoolSetAttribute", succeed},
                           {"cudaMemPoolDestroy", succeed},
                           {"cudaHostRegister", succeed},
                           {"cudaHostUnregister", succeed},
                           {"cudaHostGetDevicePointer", [](void** mapped, void* data) { return answer(mapped, data); }},
                           {"cudaMemset", set_memory},
                           {"cudaMemsetAsync", set_memory},
                           {"cudaMemcpy", copy_memory},
                           {"cudaMemcpyAsync", copy_memory},
                           {"cudaPointerGetAttributes", pointer_attributes},
                       });
}

int run_host_function(cudaStream_t /*stream*/, cudaHostFn_t function, void* argument) {
  function(argument);
  return cudaSuccess;
}

void* stream_function(std::string_view name) {
  return look_up(name,
                 {
                     {"cudaStreamCreateWithFlags", make_handle},
                     {"cudaStreamCreateWithPriority", make_handle},
                     {"cudaStreamGetId", [](std::uintptr_t stream, std::uintptr_t* id) { return answer(id, stream); }},
                     {"cudaStreamWaitEvent", succeed},
                     {"cudaStreamQuery", succeed},
                     {"cudaStreamSynchronize", succeed},
                     {"cudaStreamDestroy", succeed},
                     {"cudaEventCreate", make_handle},
                     {"cudaEventCreateWithFlags", make_handle},
                     {"cudaEventRecord", succeed},
                     {"cudaEventQuery", succeed},
                     {"cudaEventSynchronize", succeed},
                     {"cudaEventDestroy", succeed},
                     {"cudaFuncGetAttributes", succeed},
                     {"cudaFuncSetAttribute", succeed},
                     {"cudaGetFuncBySymbol", [](void** kernel, void* symbol) { return answer(kernel, symbol); }},
                     {"cudaLaunchKernel", count_kernel},
                     {"cudaLaunchKernelExC", count_kernel},
                     {"cudaLaunchHostFunc", run_host_function},
                 });
}

/// NCCL learns from the simulator whether the program's stream is being captured, and the simulator's graph keeps
/// NCCL's user objects alive. The nodes that NCCL adds to the graph are discarded.
cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                         cudaGraph_t* graph) {
  *status = cudaStreamCaptureStatusNone;
  return captured_end_of(stream).graph ? cudaStreamGetCaptureInfo(stream, status, id, graph) : cudaSuccess;
}

cudaError_t is_capturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return capture_info(stream, status, nullptr, nullptr);
}

int add_kernel_node(std::uintptr_t* node) {
  count_kernel();
  return make_handle(node);
}

void* graph_function(std::string_view name) {
  return look_up(name, {
                           {"cudaStreamIsCapturing", is_capturing},
                           {"cudaStreamGetCaptureInfo", capture_info},
                           {"cudaStreamUpdateCaptureDependencies", succeed},
                           {"cudaThreadExchangeStreamCaptureMode", succeed},
                           {"cudaUserObjectCreate", cudaUserObjectCreate},
                           {"cudaGraphRetainUserObject", cudaGraphRetainUserObject},
                           {"cudaGraphAddKernelNode", add_kernel_node},
                           {"cudaGraphAddHostNode", make_handle},
                           {"cudaGraphAddEventRecordNode", make_handle},
                           {"cudaGraphAddEventWaitNode", make_handle},
                           {"cudaGraphAddDependencies", succeed},
                       });
}

}  // namespace

int count_kernel() {
  count(current_device(), &Counts::nccl_launches);
  return cudaSuccess;
}

void* runtime_function(std::string_view name) {
  if (!name.starts_with("cuda") || name.find('.') != std::string_view::npos) return nullptr;
  // A suffix such as "_v2" names a later version of the same call.
  name = name.substr(0, name.find('_'));
  for (const auto table : {device_function, memory_function, stream_function, graph_function}) {
    if (void* const found = table(name)) return found;
  }
  // Every other call gets a stub that fails, because the real runtime would look for a driver.
  return Stub(name, [] { return cudaErrorNotSupported; }).address;
}

}  // namespace gradsync::sim::simulated_host
