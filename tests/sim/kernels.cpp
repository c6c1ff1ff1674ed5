// Compiles the project's kernels, unchanged, for the host. A launch becomes a task that plays every thread in turn.
#include <cuda_runtime.h>

#include <mutex>
#include <set>
#include <utility>

#include "cuda_kernels/copy.cuh"
#include "cuda_kernels/sum.cuh"
#include "tests/sim/memory.hpp"
#include "tests/sim/scheduler.hpp"
#include "tests/sim/state.hpp"

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier, bugprone-suspicious-include): CUDA's names

namespace gradsync::sim {
namespace {

/// Returns whether this call had to load the kernel on the current device.
bool load(const void* kernel) {
  static std::mutex mutex;
  static auto* const loaded = new std::set<std::pair<int, const void*>>;
  const std::lock_guard lock(mutex);
  return loaded->emplace(current_device(), kernel).second;
}

template <class From, class To, std::size_t Capacity>
void check_pointers(const kernels::CopyKernel<From, To, Capacity>& body) {
  for (std::size_t i = 0; i < body.size; ++i) {
    const kernels::Segment& segment = body.entries[i].segment;
    if (segment.from != nullptr) require_registered(segment.from, segment.count * sizeof(From));
    require_registered(segment.to, segment.count * sizeof(To));
  }
}

template <class T>
void check_pointers(const kernels::SumKernel<T>& body) {
  const kernels::OrderedSum& sum = body.sum;
  require_registered(sum.terms, (((sum.term_count - 1) * sum.stride) + sum.count) * sizeof(T));
  require_registered(sum.result, sum.count * sizeof(T));
}

template <class Body>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Body), const Body& body) {
  static_assert(sizeof(Body) <= 32764, "CUDA's limit for a kernel's arguments");
  const unsigned blocks = config->gridDim.x;
  const unsigned threads = config->blockDim.x;
  if (blocks == 0 || threads == 0 || threads > 1024) return cudaErrorInvalidConfiguration;
  if (device_of(config->stream) != current_device()) return cudaErrorInvalidResourceHandle;
  check_pointers(body);
  if (load(reinterpret_cast<const void*>(kernel))) synchronize_device(current_device());
  count(current_device(), &Counts::kernel_launches);

  enqueue(config->stream, [=, first = static_cast<unsigned>(draw(blocks))] {
    for (unsigned block = 0; block < blocks; ++block) {
      for (unsigned thread = threads; thread-- > 0;) body({(first + block) % blocks, blocks, thread});
    }
    return true;
  });
  return cudaSuccess;
}

}  // namespace
}  // namespace gradsync::sim

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* func) {
  *attr = {};
  gradsync::sim::load(func);
  return cudaSuccess;
}

// The `__global__` function that reads these only has to compile. Calling it would copy its argument for each thread,
// so a launch calls its body directly.
constexpr uint3 threadIdx{};
constexpr uint3 blockIdx{};
constexpr uint3 gridDim{};

#undef __launch_bounds__
#undef __grid_constant__
#define __launch_bounds__(threads)
#define __grid_constant__
#define cudaLaunchKernelEx gradsync::sim::launch_kernel
#include "cuda_kernels/kernels.cu"

// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier, bugprone-suspicious-include)
