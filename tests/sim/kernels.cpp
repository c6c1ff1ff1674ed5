// Compiles gradsync's CUDA kernels, unchanged, for the host. A launch becomes a task that checks the kernel's pointers
// and then runs its threads one after another. Lazy loading is modelled: the first launch of a kernel that is not yet
// loaded synchronises the device. Threads never run concurrently, so warps, shared memory and data races are not
// modelled.
#include <cuda_runtime.h>

#include <mutex>
#include <set>
#include <utility>

#include "cuda_kernels/checks.cuh"
#include "cuda_kernels/copy.cuh"
#include "cuda_kernels/fold.cuh"
#include "cuda_kernels/recode.cuh"
#include "cuda_kernels/sum.cuh"
#include "tests/sim/capture.hpp"
#include "tests/sim/memory.hpp"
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

/// Checks each segment's pointers. A destination has `to_bytes` for each element if `per_element`, and otherwise
/// `to_bytes` in total.
void check_pointers(const kernels::Tiles& tiles, std::size_t from_bytes, std::size_t to_bytes, bool per_element) {
  if (tiles.resident != nullptr) require_registered(tiles.resident, tiles.entry_count * sizeof(kernels::Entry));
  for (const auto& [segment, first] :
       std::span(tiles.resident != nullptr ? tiles.resident : tiles.carried.data(), tiles.entry_count)) {
    if (segment.from != nullptr) require_registered(segment.from, segment.count * from_bytes);
    require_registered(segment.to, (per_element ? segment.count : 1) * to_bytes);
  }
}

template <class T>
void check_optional(const T* pointer, std::size_t count = 1) {
  if (pointer != nullptr) require_registered(pointer, count * sizeof(T));
}

template <class From, class To>
void check_pointers(const kernels::CopyKernel<From, To>& body) {
  check_pointers(body.tiles, sizeof(From), sizeof(To), true);
  check_optional(body.weight);
  check_optional(body.total);
  check_optional(body.only_if);
}

template <class T>
void check_pointers(const kernels::SquaresKernel<T>& body) {
  check_pointers(body.tiles, sizeof(T), 0, false);
  require_registered(body.partials, kernels::kPartials * sizeof(double));
}

template <class Word>
void check_pointers(const kernels::DigestKernel<Word>& body) {
  check_pointers(body.tiles, sizeof(Word), sizeof(std::uint64_t), false);
}

void check_pointers(const kernels::SubtotalKernel& body) {
  require_registered(body.partials, kernels::kPartials * sizeof(double));
  require_registered(body.subtotals, kernels::kSubtotals * sizeof(double));
}

void check_pointers(const kernels::RootKernel& body) {
  require_registered(body.subtotals, kernels::kSubtotals * sizeof(double));
  for (const double* pair : {body.result, body.copy}) require_registered(pair, 2 * sizeof(double));
}

void check_pointers(const kernels::TickKernel& body) { require_registered(body.counter, sizeof(std::uint64_t)); }

void check_pointers(const kernels::WriteKernel& body) {
  require_registered(body.to, sizeof(kernels::Words));
  require_registered(body.signals, sizeof(kernels::Signals));
}

void check_pointers(const kernels::CompareKernel& body) {
  require_registered(body.comparison.seen, sizeof(kernels::Words));
  require_registered(body.comparison.signals, sizeof(kernels::Signals));
}

void check_pointers(const kernels::MakeTokenKernel& body) {
  require_registered(body.token, sizeof(kernels::StepToken));
  require_registered(body.signals, sizeof(kernels::Signals));
}

void check_pointers(const kernels::CheckTokenKernel& body) {
  require_registered(body.check.token, sizeof(kernels::StepToken));
  require_registered(body.check.skip, sizeof(float));
  if (body.check.norm != nullptr) require_registered(body.check.norm, 2 * sizeof(double));
  require_registered(body.check.signals, sizeof(kernels::Signals));
}

template <class T>
void check_pointers(const kernels::SumKernel<T>& body) {
  const kernels::OrderedSum& sum = body.sum;
  const std::size_t strided = sum.term_count - (sum.last_term == nullptr ? 0 : 1);
  if (sum.last_term != nullptr) require_registered(sum.last_term, sum.count * sizeof(T));
  require_registered(sum.terms, (((strided - 1) * sum.stride) + sum.count) * sizeof(T));
  require_registered(sum.result, sum.count * sizeof(T));
  check_optional(sum.weights, sum.term_count);
  check_optional(sum.total);
}

void check_pointers(const kernels::RecodeKernel& body) {
  const auto& [count, entry_count, resident, carried] = body.tiles;
  const kernels::Recoding& recoding = body.recoding;
  const std::size_t width = body.type == kernels::Type::f32 ? 4 : 2;
  check_optional(resident, entry_count);
  check_optional(recoding.weights, recoding.term_count);
  check_optional(recoding.total);
  for (const auto& [span, first] : std::span(resident != nullptr ? resident : carried.data(), entry_count)) {
    for (const void* plain : {span.from, static_cast<const void*>(span.to)}) {
      if (plain != nullptr) require_registered(plain, span.count * width);
    }
    const auto check_message = [&](const std::byte* message) {
      require_registered(message + span.offset_bytes, kernels::coded_bytes(span.count));
    };
    if (recoding.coded_sum != nullptr) check_message(recoding.coded_sum);
    for (std::size_t term = 0; term < recoding.term_count; ++term) {
      if (term != recoding.plain_term) check_message(recoding.messages + (term * recoding.stride_bytes));
    }
  }
}

template <class T>
void check_pointers(const kernels::RowKernel<T>& body) {
  const kernels::RowSum& sum = body.sum;
  require_registered(sum.results, sum.result_count * sum.width * sizeof(T));
  require_registered(sum.starts, (sum.result_count + 1) * sizeof(*sum.starts));
  const std::span terms(sum.terms, sum.starts[sum.result_count]);
  require_registered(terms.data(), terms.size_bytes());
  require_registered(sum.rows, (std::ranges::max(terms, {}, &kernels::RowTerm::row).row + 1) * sum.width * sizeof(T));
}

template <class Body>
cudaError_t launch_kernel(const cudaLaunchConfig_t* config, void (*kernel)(Body), const Body& body) {
  static_assert(sizeof(Body) <= 4096, "the most arguments that any CUDA takes");
  const unsigned blocks = config->gridDim.x;
  const unsigned threads = config->blockDim.x;
  if (blocks == 0 || threads == 0 || threads > 1024) return cudaErrorInvalidConfiguration;
  if (device_of(config->stream) != current_device()) return cudaErrorInvalidResourceHandle;
  if (load(reinterpret_cast<const void*>(kernel))) synchronize_device(current_device());
  count(current_device(), &Counts::kernel_launches);
  if (blocks > kNarrowGrid) count(current_device(), &Counts::wide_launches);

  submit(config->stream, [=, first = static_cast<unsigned>(draw(blocks))] {
    check_pointers(body);
    // A kernel that spins on the device is modelled as a task that the scheduler retries.
    if constexpr (requires { body.may_end(); }) return body.may_end();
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

// The `__global__` wrapper that reads these variables only has to compile. Calling it would copy its argument for each
// thread, so a launch calls the kernel's body directly.
constexpr uint3 threadIdx{};
constexpr uint3 blockIdx{};
constexpr uint3 gridDim{};

#undef __launch_bounds__
#undef __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __grid_constant__
#define cudaLaunchKernelEx gradsync::sim::launch_kernel
#include "cuda_kernels/kernels.cu"

// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier, bugprone-suspicious-include)
