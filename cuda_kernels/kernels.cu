#include "cuda_kernels/kernels.hpp"

#include <cuda_runtime.h>

#include "cuda_kernels/checks.cuh"
#include "cuda_kernels/copy.cuh"
#include "cuda_kernels/fold.cuh"
#include "cuda_kernels/recode.cuh"
#include "cuda_kernels/sum.cuh"

namespace gradsync::kernels {
namespace {

template <class Body>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerProcessor) run(const __grid_constant__ Body body) {
  body(Thread{blockIdx.x, gridDim.x, threadIdx.x});
}

template <class Body>
cudaError_t launch(const Body& body, std::size_t blocks, const Queue& queue) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, queue.most_blocks)));
  config.blockDim = dim3(kBlockThreads);
  config.stream = queue.stream;
  return cudaLaunchKernelEx(&config, run<Body>, body);
}

template <class... Bodies>
cudaError_t load() {
  for (const void* kernel : {reinterpret_cast<const void*>(run<Bodies>)...}) {
    cudaFuncAttributes attributes{};
    if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

template <class Body, class Part>
EntryOf<Part> add_entry(Body& body, const Part& segment) {
  const EntryOf<Part> entry{segment, body.tiles.count};
  body.tiles.count += Body::tiles_of(segment);
  ++body.tiles.entry_count;
  return entry;
}

/// Puts the table in the device's cache. `tiles.resident` stays null if it fits in the arguments or the cache is full.
template <class Body, class Part>
cudaError_t place_table(Body& body, std::span<const Part> segments, const Queue& queue) {
  queue.tables->start_draft();
  for (const Part& segment : segments) {
    if (segment.count > 0) queue.tables->add_to_draft(add_entry(body, segment));
  }
  if (body.tiles.entry_count <= kInlineEntriesOf<Part>) return cudaSuccess;
  const void* resident = nullptr;
  const cudaError_t status = queue.tables->place_draft(queue.stream, resident);
  body.tiles.resident = static_cast<const EntryOf<Part>*>(resident);
  return status;
}

/// Launches once if the table fits in the kernel's arguments or in the cache, and else once per `kInlineEntriesOf`.
template <class Body, class Part>
cudaError_t launch_tiled(Body body, std::span<const Part> segments, const Queue& queue) {
  TilesOf<Part>& tiles = body.tiles;
  if (segments.size() > kInlineEntriesOf<Part> && queue.tables != nullptr) {
    if (const cudaError_t status = place_table(body, segments, queue); status != cudaSuccess) return status;
    if (tiles.resident != nullptr) return launch(body, tiles.count, queue);
  }
  for (auto next = segments.begin(); next != segments.end();) {
    tiles.count = tiles.entry_count = 0;
    for (std::size_t at = 0; next != segments.end() && at < kInlineEntriesOf<Part>; ++next) {
      if (next->count > 0) tiles.carried[at++] = add_entry(body, *next);
    }
    if (tiles.count == 0) break;
    if (const cudaError_t status = launch(body, tiles.count, queue); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

template <class From, class To = From>
cudaError_t launch_copy(std::span<const Segment> segments, const Transform& transform, const Queue& queue) {
  CopyKernel<From, To> kernel;
  kernel.given_scale = static_cast<Wide<From>>(transform.scale);
  kernel.weight = transform.weight;
  kernel.total = transform.total;
  kernel.only_if = transform.only_if;
  kernel.verbatim = transform.scale == 1 && transform.weight == nullptr;
  return launch_tiled(kernel, segments, queue);
}

/// Returns `call(T())` for the floating-point type `T` that `type` names.
template <class Call>
cudaError_t with_float(Type type, Call call) {
  switch (type) {
    case Type::f64: return call(double{});
    case Type::f32: return call(float{});
    case Type::f16: return call(F16{});
    case Type::bf16: return call(BF16{});
    case Type::byte: break;
  }
  return cudaErrorInvalidValue;
}

}  // namespace

cudaError_t copy_segments(std::span<const Segment> segments, const Transform& transform, const Queue& queue) {
  const auto is = [&](Type from, Type to) { return transform.from == from && transform.to == to; };
  if (is(Type::f32, Type::f16)) return launch_copy<float, F16>(segments, transform, queue);
  if (is(Type::f32, Type::bf16)) return launch_copy<float, BF16>(segments, transform, queue);
  if (is(Type::f16, Type::f32)) return launch_copy<F16, float>(segments, transform, queue);
  if (is(Type::bf16, Type::f32)) return launch_copy<BF16, float>(segments, transform, queue);
  if (is(Type::byte, Type::byte) && transform.scale == 1) return launch_copy<std::byte>(segments, transform, queue);
  if (transform.from != transform.to) return cudaErrorInvalidValue;
  return with_float(transform.from, [&](auto zero) { return launch_copy<decltype(zero)>(segments, transform, queue); });
}

cudaError_t sum_in_order(const OrderedSum& sum, Type type, const Queue& queue) {
  if (sum.count == 0) return cudaSuccess;
  return with_float(type, [&](auto zero) {
    using Kernel = SumKernel<decltype(zero)>;
    const std::size_t per_block = Kernel::kLanes * kBlockThreads;
    return launch(Kernel{sum}, (sum.count + per_block - 1) / per_block, queue);
  });
}

cudaError_t recode(std::span<const CodedSpan> spans, const Recoding& recoding, Type type, const Queue& queue) {
  if (type == Type::f64 || type == Type::byte) return cudaErrorInvalidValue;
  return launch_tiled(RecodeKernel{recoding, type, {}}, spans, queue);
}

cudaError_t sum_rows(const RowSum& sum, Type type, const Queue& queue) {
  const std::size_t blocks = ((sum.result_count * sum.width) + kBlockThreads - 1) / kBlockThreads;
  if (blocks == 0) return cudaSuccess;
  return with_float(type, [&](auto zero) { return launch(RowKernel<decltype(zero)>{sum}, blocks, queue); });
}

// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes there
cudaError_t add_squares(std::span<const Segment> segments, Type type, double* partials, cudaStream_t stream) {
  // A fixed grid and no table cache make the order of additions depend only on the segments' counts.
  return with_float(type, [&](auto zero) {
    return launch_tiled(SquaresKernel<decltype(zero)>{partials, {}}, segments, {stream, kPartials / kBlockThreads});
  });
}

cudaError_t subtotal(const double* partials, double* subtotals, cudaStream_t stream) {
  return launch(SubtotalKernel{partials, subtotals}, 1, {stream});
}

cudaError_t take_root(const double* subtotals, double* result, double* copy, cudaStream_t stream) {
  return launch(RootKernel{subtotals, result, copy}, 1, {stream});
}

cudaError_t add_digests(std::span<const Segment> segments, std::size_t element_bytes, const Queue& queue) {
  switch (element_bytes) {
    case 1: return launch_tiled(DigestKernel<std::uint8_t>{}, segments, queue);
    case 2: return launch_tiled(DigestKernel<std::uint16_t>{}, segments, queue);
    case 4: return launch_tiled(DigestKernel<std::uint32_t>{}, segments, queue);
    case 8: return launch_tiled(DigestKernel<std::uint64_t>{}, segments, queue);
    default: return cudaErrorInvalidValue;
  }
}

cudaError_t tick(std::uint64_t* counter, cudaStream_t stream) { return launch(TickKernel{counter}, 1, {stream}); }

cudaError_t write_words(Words* to, const Words& words, const Signals* signals, cudaStream_t stream) {
  return launch(WriteKernel{to, words, signals}, 1, {stream});
}

cudaError_t hold_unless_equal(const Comparison& comparison, cudaStream_t stream) {
  return launch(CompareKernel{comparison}, 1, {stream});
}

cudaError_t make_token(StepToken* token, std::uint64_t history, const Signals* signals, cudaStream_t stream) {
  return launch(MakeTokenKernel{token, history, signals}, 1, {stream});
}

cudaError_t check_token(const TokenCheck& check, cudaStream_t stream) {
  return launch(CheckTokenKernel{check}, 1, {stream});
}

cudaError_t load_kernels() {
  return load<CopyKernel<double, double>, CopyKernel<float, float>, CopyKernel<F16, F16>, CopyKernel<BF16, BF16>,
              CopyKernel<float, F16>, CopyKernel<float, BF16>, CopyKernel<F16, float>, CopyKernel<BF16, float>,
              CopyKernel<std::byte, std::byte>, SumKernel<double>, SumKernel<float>, SumKernel<F16>, SumKernel<BF16>,
              SquaresKernel<double>, SquaresKernel<float>, SquaresKernel<F16>, SquaresKernel<BF16>, SubtotalKernel,
              RootKernel, DigestKernel<std::uint8_t>, DigestKernel<std::uint16_t>, DigestKernel<std::uint32_t>,
              DigestKernel<std::uint64_t>, RecodeKernel, RowKernel<double>, RowKernel<float>, RowKernel<F16>,
              RowKernel<BF16>, TickKernel, WriteKernel, CompareKernel, MakeTokenKernel, CheckTokenKernel>();
}

}  // namespace gradsync::kernels
