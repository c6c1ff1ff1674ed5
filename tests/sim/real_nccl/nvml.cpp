// Stubs for the NVML calls from which NCCL learns the topology. They describe eight H100s whose NVLinks all go to one
// switch, and no other topology. The CUDA Toolkit may lack nvml.h, so the few types are declared here. A device's
// handle is its index plus one.
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>

#include "tests/sim/real_nccl/simulated_host.hpp"
#include "tests/sim/sim.hpp"

namespace gradsync::sim::simulated_host {
namespace {

using Handle = std::intptr_t;

constexpr int kNotSupported = 3;
constexpr unsigned kNvlinkStateField = 165;
constexpr unsigned kH100PciId = 0x233010DE;
constexpr int kSwitchType = 2;
constexpr int kSwitchBus = 0xF0;

struct PciInfo {
  std::array<char, 16> bus_id;
  unsigned domain;
  unsigned bus;
  unsigned device;
  unsigned device_id;
  unsigned subsystem_id;
  std::array<char, 32> long_bus_id;
};

struct FieldValue {
  unsigned field;
  unsigned scope;
  std::int64_t timestamp;
  std::int64_t latency_us;
  int type;
  int status;
  std::uint64_t value;
};

int describe_bus(int bus, PciInfo* info) {
  *info = {{}, kPciDomain, static_cast<unsigned>(bus), 0, kH100PciId, 0, {}};
  pci_bus_id(bus).copy(info->bus_id.data(), info->bus_id.size() - 1);
  ("0000" + pci_bus_id(bus)).copy(info->long_bus_id.data(), info->long_bus_id.size() - 1);
  return 0;
}

int handle_by_bus_id(const char* bus_id, Handle* handle) {
  return answer(handle, std::strtol(std::strchr(bus_id, ':') + 1, nullptr, 16) + 1);
}

int compute_capability(Handle /*device*/, int* major, int* minor) {
  *minor = 0;
  return answer(major, kComputeCapabilityMajor);
}

int field_values(Handle /*device*/, int fields, FieldValue* values) {
  for (FieldValue& each : std::span(values, static_cast<std::size_t>(fields))) {
    each.status = each.field == kNvlinkStateField ? 0 : kNotSupported;
    each.value = 1;
  }
  return 0;
}

}  // namespace

std::string pci_bus_id(int device) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%04X:%02X:00.0", kPciDomain, static_cast<unsigned>(device));
  return text.data();
}

void* nvml_function(std::string_view name) {
  // All NVLinks go to the switch. Older NCCL versions infer that from a remote PCI device that is not in /sys.
  return look_up(
      name.substr(0, name.find('_')),
      {
          {"nvmlInit", succeed},
          {"nvmlShutdown", succeed},
          {"nvmlErrorString", [] { return kErrorText; }},
          {"nvmlDeviceGetCount", [](int* devices) { return answer(devices, kDevices); }},
          {"nvmlDeviceGetHandleByIndex", [](int index, Handle* handle) { return answer(handle, index + 1); }},
          {"nvmlDeviceGetHandleByPciBusId", handle_by_bus_id},
          {"nvmlDeviceGetIndex", [](int handle, int* index) { return answer(index, handle - 1); }},
          {"nvmlDeviceGetPciInfo", [](int handle, PciInfo* info) { return describe_bus(handle - 1, info); }},
          {"nvmlDeviceGetCudaComputeCapability", compute_capability},
          {"nvmlDeviceGetCurrPcieLinkGeneration", [](Handle, int* generation) { return answer(generation, 5); }},
          {"nvmlDeviceGetCurrPcieLinkWidth", [](Handle, int* lanes) { return answer(lanes, 16); }},
          {"nvmlDeviceGetP2PStatus", [](Handle, Handle, int, int* problem) { return answer(problem, 0); }},
          {"nvmlDeviceGetFieldValues", field_values},
          {"nvmlDeviceGetNvLinkState", [](Handle, int, int* active) { return answer(active, 1); }},
          {"nvmlDeviceGetNvLinkCapability", [](Handle, int, int, int* capable) { return answer(capable, 1); }},
          {"nvmlDeviceGetNvLinkRemoteDeviceType", [](Handle, int, int* type) { return answer(type, kSwitchType); }},
          {"nvmlDeviceGetNvLinkRemotePciInfo",
           [](Handle, int, PciInfo* info) { return describe_bus(kSwitchBus, info); }},
      });
}

}  // namespace gradsync::sim::simulated_host
