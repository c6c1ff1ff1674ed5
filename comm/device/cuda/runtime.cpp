#include "comm/device/cuda/runtime.hpp"

#include <cuda.h>

#include <cstring>
#include <stdexcept>
#include <tuple>

#include "comm/base/reject.hpp"

namespace gradsync::detail::cuda {
namespace {

bool completed(cudaError_t status, const char* call) {
  if (status != cudaErrorNotReady) check(status, call);
  return status == cudaSuccess;
}

/// Looks up a driver function at run time, because a program linked against libcuda cannot start without a driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  check(status == cudaSuccess && function == nullptr ? cudaErrorSymbolNotFound : status, name);
  return reinterpret_cast<Function*>(function);
}

void check_driver(CUresult status, const char* call) {
  if (status != CUDA_SUCCESS)
    throw std::runtime_error(fmt::format("{}: CUDA error {}", call, static_cast<int>(status)));
}

}  // namespace

bool supports_multicast(Device device) {
  CUdevice handle = 0;
  check_driver(driver_function<decltype(cuDeviceGet)>("cuDeviceGet")(&handle, device.index()), "cuDeviceGet");
  int supported = 0;
  // An older driver does not know this attribute and returns an error, which counts as no support.
  return driver_function<decltype(cuDeviceGetAttribute)>("cuDeviceGetAttribute")(
             &supported, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED, handle) == CUDA_SUCCESS &&
         supported != 0;
}

void write_when_reached(Stream stream, std::uint32_t* pinned, std::uint32_t value) {
  static const auto write = driver_function<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32");
  check_driver(write(native(stream), reinterpret_cast<CUdeviceptr>(pinned), value, CU_STREAM_WRITE_VALUE_DEFAULT),
               "cuStreamWriteValue32");
}

bool thread_has_context() {
  static const auto get_current = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get_current(&context) == CUDA_SUCCESS && context != nullptr;
}

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(fmt::format("{}: {}", call, cudaGetErrorString(status)));
}

void require_device(std::string_view call, int device) {
  if (device < 0) reject("{}: set `device` to this rank's CUDA device, such as its rank within the host", call);
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    reject("{}: no GPU can be used ({})", call, cudaGetErrorString(status));
  }
  if (device >= count) reject("{}: there is no CUDA device {}, only {} in all", call, device, count);
}

DeviceScope::DeviceScope(Device device) : device_(device.index()) {
  check(cudaGetDevice(&previous_), "cudaGetDevice");
  if (previous_ == device_) return;
  if (!thread_has_context()) previous_ = device_;
  check(cudaSetDevice(device_), "cudaSetDevice");
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

void adopt_thread(Device device) {
  check(cudaSetDevice(device.index()), "cudaSetDevice");
  cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
}

OwnedStream::OwnedStream() : stream_(nullptr, cudaStreamDestroy) {
  cudaStream_t stream = nullptr;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "cudaDeviceGetStreamPriorityRange");
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "cudaStreamCreateWithPriority");
  stream_.reset(stream);
}

bool OwnedStream::idle() const { return completed(cudaStreamQuery(get()), "cudaStreamQuery"); }

Event::Event(Timed timed) : event_(nullptr, cudaEventDestroy) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed == Timed::yes ? cudaEventDefault : cudaEventDisableTiming),
        "cudaEventCreateWithFlags");
  event_.reset(event);
}

void Event::record(Stream stream) { check(cudaEventRecord(event_.get(), native(stream)), "cudaEventRecord"); }

void Event::make_stream_wait(Stream stream) const {
  check(cudaStreamWaitEvent(native(stream), event_.get(), 0), "cudaStreamWaitEvent");
}

bool Event::reached() const {
  const OutsideCapture outside;
  return completed(cudaEventQuery(event_.get()), "cudaEventQuery");
}

double Event::microseconds_since(const Event& other) const {
  const OutsideCapture outside;
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, other.event_.get(), event_.get()), "cudaEventElapsedTime");
  return milliseconds * 1e3;
}

std::shared_ptr<void> own(void* data, cudaError_t (*release)(void*), Device device, Timeout timeout) {
  return {data, [=](void* memory) {
            std::ignore = run_until(Clock::now() + timeout, [=] {
              const OutsideCapture outside;
              if (cudaSetDevice(device.index()) == cudaSuccess) release(memory);
            });
          }};
}

std::shared_ptr<void> allocate_device(std::size_t size_bytes, Device device, Timeout timeout) {
  const OutsideCapture outside;
  void* data = nullptr;
  check(cudaMalloc(&data, size_bytes), fmt::format("cudaMalloc of {} bytes", size_bytes).c_str());
  return own(data, cudaFree, device, timeout);
}

std::shared_ptr<void> allocate_pinned(std::size_t size_bytes, Device device, Timeout timeout) {
  const OutsideCapture outside;
  void* data = nullptr;
  check(cudaHostAlloc(&data, size_bytes, cudaHostAllocMapped),
        fmt::format("cudaHostAlloc of {} bytes", size_bytes).c_str());
  std::memset(data, 0, size_bytes);
  return own(data, cudaFreeHost, device, timeout);
}

}  // namespace gradsync::detail::cuda
