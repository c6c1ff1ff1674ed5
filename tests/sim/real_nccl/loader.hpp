#pragma once

#include <nccl.h>

namespace gradsync::sim::pretend {

/// A function of NVIDIA's library, which this process loaded before `main` and put on the pretend host. Null if that
/// version lacks it. GRADSYNC_SIM_NCCL names another libnccl.so.2 than the one that the build found.
///
/// If the library is stripped, or this is not x86-64, the process says so and exits with 77, which Meson takes for a
/// skipped test.
void* real_function(const char* name);

template <auto& kDeclaration>
auto* real_function_like(const char* name) {
  static void* const address = real_function(name);
  return reinterpret_cast<decltype(&kDeclaration)>(address);
}

}  // namespace gradsync::sim::pretend

/// NVIDIA's function of this name. The plain name is the simulator's.
#define GRADSYNC_REAL(function) ::gradsync::sim::pretend::real_function_like<function>(#function)
