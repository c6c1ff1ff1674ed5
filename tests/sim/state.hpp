// What the parts of the simulation share.
#pragma once

#include <cstdint>

#include "tests/sim/sim.hpp"

namespace gradsync::sim {

/// The calling thread's CUDA device.
int& current_device();

/// A number below `bound`, from the seeded sequence.
std::uint64_t draw(std::uint64_t bound);

void count(int device, std::uint64_t Counts::* counter, std::int64_t change = 1);

/// Whether the calling thread is one that the library started and named "gradsync-*".
bool on_library_thread();

/// Sleeps for a moment, between two looks at something that another rank or thread changes.
void nap();

/// The fault, if any, that strikes this call.
Fault next_fault(int device);

/// Ends the process, for a mistake that real hardware would answer with corruption or a crash.
[[noreturn]] void misuse(const char* what);

}  // namespace gradsync::sim
