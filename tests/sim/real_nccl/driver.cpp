// Stubs for the CUDA driver calls that NVIDIA's library looks up with cudaGetDriverEntryPoint. They model contexts,
// virtual memory and the creation of multicast objects. Kernel launches are only counted, and multicast moves no data.
// Device addresses and memory handles, which are 64-bit integers in the driver, are pointers here.
#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "tests/sim/real_nccl/allocations.hpp"
#include "tests/sim/real_nccl/simulated_host.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim::simulated_host {
namespace {

constexpr std::size_t kGranularityBytes = std::size_t{2} << 20;

int driver_attribute(int* value, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: return answer(value, 1);
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED: return answer(value, multicast ? 1 : 0);
    default: return answer(value, 0);
  }
}

int current_context(void** context) {
  static std::array<char, kDevices> contexts;
  return answer(context, &contexts.at(static_cast<std::size_t>(current_device())));
}

int device_uuid(CUuuid* uuid, CUdevice device) { return answer(uuid, {{static_cast<char>(device + 1)}}); }

int describe_error(CUresult /*error*/, const char** text) { return answer(text, kErrorText); }

void* context_function(std::string_view name) {
  return look_up(name, {
                           {"cuGetErrorName", describe_error},
                           {"cuGetErrorString", describe_error},
                           {"cuDeviceGet", [](CUdevice* device, int ordinal) { return answer(device, ordinal); }},
                           {"cuDeviceGetAttribute", driver_attribute},
                           {"cuDeviceGetUuid", device_uuid},
                           {"cuCtxGetCurrent", current_context},
                           {"cuCtxSetCurrent", succeed},
                           {"cuCtxGetDevice", [](CUdevice* device) { return answer(device, current_device()); }},
                           {"cuLaunchKernel", count_kernel},
                           {"cuLaunchKernelEx", count_kernel},
                       });
}

int granularity(std::size_t* size_bytes) { return answer(size_bytes, kGranularityBytes); }

int create_memory(Physical** handle, std::size_t size_bytes, const CUmemAllocationProp* properties) {
  const bool on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  return answer(handle, create_physical(size_bytes, on_device ? Memory::device : Memory::pinned));
}

int create_multicast(Physical** handle, const CUmulticastObjectProp* properties) {
  return answer(handle, create_physical(properties->size, Memory::pinned));
}

int release_handle(Physical* handle) {
  release_physical(handle);
  return CUDA_SUCCESS;
}

CUresult reserve(void** start, std::size_t size_bytes, std::size_t alignment) {
  *start = reserve_addresses(size_bytes, std::max(alignment, kGranularityBytes));
  return *start == nullptr ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult map_handle(void* start, std::size_t size_bytes, std::size_t offset, Physical* handle) {
  return map_physical(start, size_bytes, offset, handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

int unmap_range(void* start, std::size_t size_bytes) {
  unmap_physical(start, size_bytes);
  return CUDA_SUCCESS;
}

int export_handle(int* file, const Physical* handle, CUmemAllocationHandleType type) {
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  return answer(file, export_physical(handle));
}

Physical* physical_at(const void* data) {
  const std::optional<Mapping> mapping = find_mapping(data);
  return mapping ? mapping->physical : nullptr;
}

int retain_handle(Physical** handle, const void* data) {
  Physical* const physical = physical_at(data);
  if (physical == nullptr) return CUDA_ERROR_INVALID_VALUE;
  retain(physical);
  return answer(handle, physical);
}

/// Memory from cudaMalloc cannot be bound to a multicast object.
CUresult bind_address(Physical* /*multicast*/, std::size_t /*offset*/, const void* data) {
  return physical_at(data) == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

int address_range(void** start, std::size_t* size_bytes, const void* data) {
  const std::optional<Mapping> mapping = find_mapping(data);
  if (!mapping) return CUDA_ERROR_NOT_FOUND;
  answer(start, mapping->start);
  return answer(size_bytes, mapping->size_bytes);
}

int handle_properties(CUmemAllocationProp* properties) {
  *properties = {};
  properties->type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties->requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties->location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties->location.id = current_device();
  return CUDA_SUCCESS;
}

int pointer_attribute(int* value, CUpointer_attribute attribute, const void* data) {
  const std::optional<Mapping> mapping = find_mapping(data);
  if (!mapping) return CUDA_ERROR_INVALID_VALUE;
  const bool is_virtual = mapping->physical != nullptr;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return answer(value, mapping->device);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: return answer(value, is_virtual ? 0 : 1);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return answer(value, is_virtual ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return answer(value, mapping->kind == Memory::device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST);
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

void* virtual_memory_function(std::string_view name) {
  return look_up(name, {
                           {"cuMemGetAllocationGranularity", granularity},
                           {"cuMemCreate", create_memory},
                           {"cuMemRelease", release_handle},
                           {"cuMemAddressReserve", reserve},
                           {"cuMemAddressFree", munmap},
                           {"cuMemMap", map_handle},
                           {"cuMemUnmap", unmap_range},
                           {"cuMemSetAccess", succeed},
                           {"cuMemExportToShareableHandle", export_handle},
                           {"cuMemImportFromShareableHandle",
                            [](Physical** handle, int file) { return answer(handle, import_physical(file)); }},
                           {"cuMemRetainAllocationHandle", retain_handle},
                           {"cuMemGetAddressRange", address_range},
                           {"cuMemGetAllocationPropertiesFromHandle", handle_properties},
                           {"cuPointerGetAttribute", pointer_attribute},
                           {"cuMulticastGetGranularity", granularity},
                           {"cuMulticastCreate", create_multicast},
                           {"cuMulticastAddDevice", succeed},
                           {"cuMulticastBindMem", succeed},
                           {"cuMulticastBindAddr", bind_address},
                           {"cuMulticastUnbind", succeed},
                       });
}

}  // namespace

void* driver_function(std::string_view name) {
  void* const found = context_function(name);
  return found != nullptr ? found : virtual_memory_function(name);
}

}  // namespace gradsync::sim::simulated_host
