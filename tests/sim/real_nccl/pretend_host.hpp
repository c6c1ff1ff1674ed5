// The host that NVIDIA's library sees: eight H100s on an NVSwitch, with a network card for each. Its devices finish
// everything at once and run no kernel. Each function here gives the stand-in for the call of that name, or null.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace gradsync::sim::pretend {

void* runtime_function(std::string_view name);
void* driver_function(std::string_view name);
void* nvml_function(std::string_view name);
/// Of the C library.
void* system_function(std::string_view name);

inline constexpr int kComputeCapabilityMajor = 9;
inline constexpr std::size_t kGlobalMemoryBytes = std::size_t{80} << 30;
/// No real machine has this PCI domain, so NCCL finds nothing about the GPUs in /sys.
inline constexpr unsigned kPciDomain = 0x7E57;
inline constexpr const char* kErrorText = "an error of the pretend host, which may lack this call";

/// The stand-in for every way to launch a kernel.
int count_kernel();

/// As NVML writes it. The device's number is its bus.
std::string pci_bus_id(int device);

/// A row of a table of stand-ins.
struct StandIn {
  /// `function` is a function or a lambda without captures. It may leave out parameters at the end that it ignores,
  /// which the x86-64 calling convention allows. That lets one stand-in serve several versions of a call.
  template <class Function>
  StandIn(std::string_view call, Function function) : name(call), address(reinterpret_cast<void*>(+function)) {}

  std::string_view name;
  void* address;
};

inline void* look_up(std::string_view name, std::initializer_list<StandIn> table) {
  for (const StandIn& row : table) {
    if (row.name == name) return row.address;
  }
  return nullptr;
}

/// Zero is success in the runtime, the driver and NVML alike.
inline int succeed() { return 0; }

/// Writes the result of a call that cannot fail.
template <class T>
int answer(T* place, std::type_identity_t<T> value) {
  if (place != nullptr) *place = value;
  return 0;
}

}  // namespace gradsync::sim::pretend
