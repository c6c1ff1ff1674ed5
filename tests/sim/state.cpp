#include "tests/sim/state.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>
#include <utility>

namespace gradsync::sim {
namespace {

struct DeviceState {
  Counts counts;
  Fault fault = Fault::none;
  int healthy_calls = 0;
};

std::uint64_t seed() {
  const char* text = std::getenv("GRADSYNC_SIM_SEED");
  return text == nullptr ? 1 : std::strtoull(text, nullptr, 10);
}

// Nothing here has a destructor, so threads that the library left behind may use it while the process exits.
std::mutex state_mutex;
std::array<DeviceState, kDevices> devices;

DeviceState& state_of(int device) { return devices.at(static_cast<std::size_t>(device)); }

}  // namespace

int& current_device() {
  thread_local int device = 0;
  return device;
}

std::uint64_t draw(std::uint64_t bound) {
  const std::lock_guard lock(state_mutex);
  static std::mt19937_64 random(seed());
  return random() % bound;
}

void count(int device, std::uint64_t Counts::* counter, int change) {
  const std::lock_guard lock(state_mutex);
  state_of(device).counts.*counter += static_cast<std::uint64_t>(change);
}

Counts counts(int device) {
  const std::lock_guard lock(state_mutex);
  return state_of(device).counts;
}

void inject(int device, Fault fault, int healthy_calls) {
  const std::lock_guard lock(state_mutex);
  state_of(device).fault = fault;
  state_of(device).healthy_calls = healthy_calls;
}

Fault next_fault(int device) {
  const std::lock_guard lock(state_mutex);
  DeviceState& state = state_of(device);
  if (state.fault == Fault::none || state.healthy_calls-- > 0) return Fault::none;
  return std::exchange(state.fault, Fault::none);
}

void misuse(const char* what) {
  std::fprintf(stderr, "simulated device: %s\n", what);
  std::abort();
}

}  // namespace gradsync::sim
