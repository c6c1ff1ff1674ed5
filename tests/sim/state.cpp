#include "tests/sim/state.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <random>
#include <string_view>
#include <thread>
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

// These have trivial destructors, so threads that the library abandoned can still use them while the process exits.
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

void count(int device, std::uint64_t Counts::* counter, std::int64_t change) {
  const std::lock_guard lock(state_mutex);
  Counts& now = state_of(device).counts;
  now.*counter += static_cast<std::uint64_t>(change);
  now.peak_device_bytes = std::max(now.peak_device_bytes, now.device_bytes);
  now.peak_nccl_device_bytes = std::max(now.peak_nccl_device_bytes, now.nccl_device_bytes);
}

bool on_library_thread() {
  thread_local const bool answer = [] {
    std::array<char, 16> text{};
    pthread_getname_np(pthread_self(), text.data(), text.size());
    // An unnamed thread inherits the program's name, which may also start with "gradsync-".
    const std::string_view name = text.data();
    return name.starts_with("gradsync-") && !std::string_view(program_invocation_short_name).starts_with(name);
  }();
  return answer;
}

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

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
