// The state that all parts of the simulator share: the current device, the random numbers, the counters and the
// injected faults. Each process has its own.
#pragma once

#include <cstdint>

#include "tests/sim/sim.hpp"

namespace gradsync::sim {

/// The calling thread's CUDA device.
int& current_device();

/// Returns a random number below `bound`, from the sequence that GRADSYNC_SIM_SEED seeds.
std::uint64_t draw(std::uint64_t bound);

void count(int device, std::uint64_t Counts::* counter, std::int64_t change = 1);

/// Whether the calling thread is one that the library started and named "gradsync-*".
bool on_library_thread();

/// Sleeps briefly. Polling loops call this between attempts.
void nap();

/// Returns the fault to inject into the current NCCL call, which may be `Fault::none`.
Fault next_fault(int device);

/// Ends the process with a message. It reports mistakes that would corrupt data or crash on real hardware.
[[noreturn]] void misuse(const char* what);

}  // namespace gradsync::sim
