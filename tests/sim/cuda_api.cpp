// Implements the CUDA runtime and driver calls that gradsync makes, on top of the simulator's streams and memory. The
// rest of CUDA is not modelled, so a new runtime call fails to link until it is added here.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <future>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/sim/capture.hpp"
#include "tests/sim/memory.hpp"
#include "tests/sim/state.hpp"

namespace sim = gradsync::sim;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): CUDA's names

struct CUevent_st {
  struct Record {
    sim::Point point{};
    sim::CapturedPoint captured{};
    /// Null unless the event is timed.
    std::shared_ptr<std::chrono::steady_clock::time_point> time{};
  };

  bool timed = false;
  int device = sim::current_device();
  std::mutex mutex{};
  Record record{};

  Record latest() {
    const std::lock_guard lock(mutex);
    return record;
  }
};

namespace {

thread_local bool has_context = false;

CUresult get_context(CUcontext* context) {
  *context = has_context ? reinterpret_cast<CUcontext>(&has_context) : nullptr;
  return CUDA_SUCCESS;
}

CUresult get_device(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < sim::kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult get_device_attribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  if (attribute != CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) return CUDA_ERROR_INVALID_VALUE;
  *value = sim::multicast ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult write_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
  auto* const word = reinterpret_cast<cuuint32_t*>(address);  // NOLINT(performance-no-int-to-ptr)
  sim::require_registered(word, sizeof(value));
  sim::count(sim::device_of(stream), &sim::Counts::stream_writes);
  sim::submit_polled(stream, [word, value] {
    std::atomic_ref(*word).store(value, std::memory_order_release);
    return true;
  });
  return CUDA_SUCCESS;
}

void* driver_function(std::string_view name) {
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(get_context);
  if (name == "cuDeviceGet") return reinterpret_cast<void*>(get_device);
  if (name == "cuDeviceGetAttribute") return reinterpret_cast<void*>(get_device_attribute);
  if (name == "cuStreamWriteValue32") return reinterpret_cast<void*>(write_value);
  return nullptr;
}

cudaError_t allocate_if_admitted(void** data, std::size_t size_bytes, sim::Memory kind) {
  if (const cudaError_t status = sim::admit_unsafe_call(); status != cudaSuccess) return status;
  *data = sim::allocate(size_bytes, kind);
  return *data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

/// How many host functions are running on each device. Only the scheduler's thread uses this.
std::array<int, sim::kDevices> running_host_functions{};

cudaError_t query(const CUevent_st::Record& record, bool blocks, cudaError_t if_captured) {
  if (record.captured.graph) return sim::reject_query(record.captured, if_captured);
  if (const cudaError_t status = sim::admit_unsafe_call(); status != cudaSuccess) return status;
  if (blocks) sim::await(record.point);
  return sim::reached(record.point) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t query(cudaStream_t stream, bool blocks) {
  return query({sim::end_of(stream), sim::captured_end_of(stream)}, blocks, cudaErrorStreamCaptureUnsupported);
}

template <class Body>
sim::Point run_later(cudaStream_t stream, Body body) {
  const sim::Step step = [body = std::move(body)] {
    body();
    return true;
  };
  return sim::capture(stream, step) ? sim::Point() : sim::enqueue(stream, step);
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "simulated error";
  }
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = sim::kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = sim::current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= sim::kDevices) return cudaErrorInvalidDevice;
  sim::current_device() = device;
  has_context = true;
  sim::count(device, &sim::Counts::selections);
  return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* result) {
#else
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long /*flags*/,
                                    cudaDriverEntryPointQueryResult* result) {
#endif
  *function = driver_function(name);
  if (result != nullptr)
    *result = *function == nullptr ? cudaDriverEntryPointSymbolNotFound : cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, static_cast<std::size_t>(size), "0000:%02d:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  if (attribute == cudaDevAttrComputeCapabilityMajor) {
    *value = 9;
  } else if (attribute == cudaDevAttrMultiProcessorCount) {
    *value = 5;
  } else {
    return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (const cudaError_t status = sim::admit_unsafe_call(); status != cudaSuccess) return status;
  sim::synchronize_device(sim::current_device());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  sim::enter_driver();
  *stream = sim::create_stream((flags & cudaStreamNonBlocking) == 0, priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  sim::enter_driver();
  sim::destroy_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return query(stream, false); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return query(stream, true); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  sim::count(sim::device_of(stream), &sim::Counts::event_waits);
  const CUevent_st::Record record = event->latest();
  if (record.captured.graph || sim::captured_end_of(stream).graph) return sim::wait_in_capture(stream, record.captured);
  sim::enqueue(stream, {}, record.point);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  sim::enter_driver();
  sim::count(sim::current_device(), &sim::Counts::events_created);
  *event = new CUevent_st{(flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  sim::enter_driver();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (sim::device_of(stream) != event->device) return cudaErrorInvalidResourceHandle;
  sim::count(event->device, &sim::Counts::event_records);
  CUevent_st::Record record;
  record.captured = sim::captured_end_of(stream);
  if (!record.captured.graph) {
    sim::Step stamp;
    if (event->timed) {
      record.time = std::make_shared<std::chrono::steady_clock::time_point>();
      stamp = [time = record.time] {
        *time = std::chrono::steady_clock::now();
        return true;
      };
    }
    record.point = sim::enqueue(stream, std::move(stamp));
  }
  const std::lock_guard lock(event->mutex);
  event->record = std::move(record);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return query(event->latest(), false, cudaErrorCapturedEvent); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return query(event->latest(), true, cudaErrorCapturedEvent); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (cudaEvent_t event : {start, end}) {
    if (!event->latest().time) return cudaErrorInvalidResourceHandle;
    if (const cudaError_t status = cudaEventQuery(event); status != cudaSuccess) return status;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->latest().time - *start->latest().time).count();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, std::size_t size_bytes) {
  return allocate_if_admitted(data, size_bytes, sim::Memory::device);
}

cudaError_t cudaHostAlloc(void** data, std::size_t size_bytes, unsigned /*flags*/) {
  return allocate_if_admitted(data, size_bytes, sim::Memory::pinned);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned /*flags*/) {
  *on_device = on_host;
  return sim::owner_of(on_host, 1) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFree(void* data) {
  if (const cudaError_t status = sim::admit_unsafe_call(); status != cudaSuccess) return status;
  sim::release(data);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  sim::enter_driver();
  const std::optional<int> owner = sim::owner_of(data, 1);
  *attributes = {};
  attributes->type = owner ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  attributes->device = owner.value_or(-2);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t size_bytes, cudaStream_t stream) {
  sim::require_registered(data, size_bytes);
  run_later(stream, [=] { std::memset(data, value, size_bytes); });
  return cudaSuccess;
}

// As in CUDA, a copy from pageable memory reads it before the call returns, and a copy to it blocks until it is done.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t size_bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (size_bytes == 0) return cudaSuccess;
  sim::count(sim::device_of(stream), &sim::Counts::copies);
  sim::Point end;
  if (sim::owner_of(from, size_bytes)) {
    end = run_later(stream, [=] { std::memcpy(to, from, size_bytes); });
  } else {
    const auto* first = static_cast<const char*>(from);
    end = run_later(stream, [to, staged = std::vector(first, first + size_bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  }
  if (!sim::owner_of(to, size_bytes)) sim::await(end);
  return cudaSuccess;
}

// The function runs on its own thread, so that it cannot block the scheduler.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const int device = sim::device_of(stream);
  sim::count(device, &sim::Counts::host_functions);
  sim::submit(stream, [=, call = std::shared_future<void>()]() mutable {
    int& running = running_host_functions.at(static_cast<std::size_t>(device));
    if (!call.valid()) {
      if (running > 0 && sim::serial_host_functions) return false;
      ++running;
      call = std::async(std::launch::async, function, argument);
    }
    if (call.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    --running;
    return true;
  });
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
