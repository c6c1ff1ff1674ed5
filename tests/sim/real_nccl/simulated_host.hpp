// The simulated host that NVIDIA's library sees: eight H100s on an NVSwitch, with a network card for each. Its devices
// complete all work at once and run no kernels. Each `*_function` here returns the stub for the named call, or null.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace gradsync::sim::simulated_host {

void* runtime_function(std::string_view name);
void* driver_function(std::string_view name);
void* nvml_function(std::string_view name);
/// Looks up the stubs for libc's functions.
void* system_function(std::string_view name);

inline constexpr int kComputeCapabilityMajor = 9;
inline constexpr std::size_t kGlobalMemoryBytes = std::size_t{80} << 30;
/// No real machine has this PCI domain, so NCCL finds nothing about the GPUs in /sys.
inline constexpr unsigned kPciDomain = 0x7E57;
inline constexpr const char* kErrorText = "an error of the simulated host, which may lack this call";

/// The stub for every call that launches a kernel.
int count_kernel();

/// Returns the device's PCI bus id in NVML's format. The bus number is the device's index.
std::string pci_bus_id(int device);

/// One entry in a table of stubs.
struct Stub {
  /// `function` is a function or a lambda without captures. It may omit trailing parameters that it ignores, which the
  /// x86-64 calling convention allows. That lets one stub serve several versions of a call.
  template <class Function>
  Stub(std::string_view call, Function function) : name(call), address(reinterpret_cast<void*>(+function)) {}

  std::string_view name;
  void* address;
};

inline void* look_up(std::string_view name, std::initializer_list<Stub> table) {
  for (const Stub& row : table) {
    if (row.name == name) return row.address;
  }
  return nullptr;
}

/// Zero means success in the CUDA runtime, the driver and NVML.
inline int succeed() { return 0; }

/// Stores `value` in an output parameter unless that is null, and returns success.
template <class T>
int answer(T* place, std::type_identity_t<T> value) {
  if (place != nullptr) *place = value;
  return 0;
}

}  // namespace gradsync::sim::simulated_host
