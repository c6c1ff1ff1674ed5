// Loads NVIDIA's libnccl.so.2 before `main`, and redirects its calls to CUDA, NVML and parts of libc to the stubs of
// the simulated host. NCCL's network transfers are dropped. GRADSYNC_SIM_NCCL selects another library than the one that
// the build found. If the library is stripped, or the machine is not x86-64, the process says so and exits with 77,
// which Meson treats as a skipped test.
#pragma once

#include <nccl.h>

namespace gradsync::sim::simulated_host {

/// Returns the address of a function in NVIDIA's library, or null if this version lacks it.
void* real_function(const char* name);

template <auto& kDeclaration>
auto* real_function_like(const char* name) {
  static void* const address = real_function(name);
  return reinterpret_cast<decltype(&kDeclaration)>(address);
}

}  // namespace gradsync::sim::simulated_host

/// NVIDIA's implementation of an NCCL function. The plain name refers to the simulator's implementation.
#define GRADSYNC_REAL(function) ::gradsync::sim::simulated_host::real_function_like<function>(#function)
