#include "cuda_kernels/kernels.hpp"

#include <cuda_runtime.h>

#include "cuda_kernels/copy.cuh"
#include "cuda_kernels/sum.cuh"

namespace gradsync::kernels {
namespace {

// A launch copies its whole argument, so the usual bucket gets a table that stays under 4 KiB.
constexpr std::size_t kSmallTable = 120;
// Enough to fill the largest device several times over.
constexpr std::size_t kMostBlocks = 4096;

template <class Body>
__global__ void __launch_bounds__(kBlockThreads) run(const __grid_constant__ Body body) {
  body(Thread{blockIdx.x, gridDim.x, threadIdx.x});
}

template <class Body>
cudaError_t launch(const Body& body, std::size_t blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, kMostBlocks)));
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, run<Body>, body);
}

template <class Body>
cudaError_t load() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(run<Body>));
}

template <class From, class To, std::size_t Capacity>
cudaError_t launch_copy(std::span<const Segment> segments, const Transform& transform, cudaStream_t stream) {
  CopyKernel<From, To, Capacity> kernel;
  kernel.given = {static_cast<Wide<From>>(transform.scale), static_cast<Wide<From>>(transform.limit)};
  kernel.weight = transform.weight;
  kernel.total = transform.total;
  kernel.verbatim = transform.scale == 1 && std::isinf(transform.limit) && transform.weight == nullptr;
  for (const Segment& segment : segments) {
    if (segment.count > 0) kernel.add(segment);
  }
  return kernel.tiles == 0 ? cudaSuccess : launch(kernel, kernel.tiles, stream);
}

struct CopyVariant {
  Type from;
  Type to;
  cudaError_t (*launch_small)(std::span<const Segment>, const Transform&, cudaStream_t);
  cudaError_t (*launch_large)(std::span<const Segment>, const Transform&, cudaStream_t);
  std::array<cudaError_t (*)(), 2> loads;
};

template <class From, class To>
constexpr CopyVariant copy_variant(Type from, Type to) {
  return {from,
          to,
          launch_copy<From, To, kSmallTable>,
          launch_copy<From, To, kSegmentsPerLaunch>,
          {load<CopyKernel<From, To, kSmallTable>>, load<CopyKernel<From, To, kSegmentsPerLaunch>>}};
}

constexpr std::array kCopyVariants{
    copy_variant<double, double>(Type::f64, Type::f64),
    copy_variant<float, float>(Type::f32, Type::f32),
    copy_variant<F16, F16>(Type::f16, Type::f16),
    copy_variant<BF16, BF16>(Type::bf16, Type::bf16),
    copy_variant<float, F16>(Type::f32, Type::f16),
    copy_variant<float, BF16>(Type::f32, Type::bf16),
    copy_variant<F16, float>(Type::f16, Type::f32),
    copy_variant<BF16, float>(Type::bf16, Type::f32),
    copy_variant<std::byte, std::byte>(Type::byte, Type::byte),
};

template <class T>
cudaError_t launch_sum(const OrderedSum& sum, cudaStream_t stream) {
  const std::size_t per_block = SumKernel<T>::kLanes * kBlockThreads;
  return launch(SumKernel<T>{sum}, (sum.count + per_block - 1) / per_block, stream);
}

}  // namespace

cudaError_t copy_segments(std::span<const Segment> segments, const Transform& transform, cudaStream_t stream) {
  const auto* variant = std::ranges::find_if(kCopyVariants, [&](const CopyVariant& candidate) {
    return candidate.from == transform.from && candidate.to == transform.to;
  });
  if (variant == kCopyVariants.end() || (transform.from == Type::byte && transform.scale != 1)) {
    return cudaErrorInvalidValue;
  }
  while (!segments.empty()) {
    const auto part = segments.first(std::min(segments.size(), kSegmentsPerLaunch));
    const auto launch_part = part.size() <= kSmallTable ? variant->launch_small : variant->launch_large;
    if (const cudaError_t status = launch_part(part, transform, stream); status != cudaSuccess) return status;
    segments = segments.subspan(part.size());
  }
  return cudaSuccess;
}

cudaError_t sum_in_order(const OrderedSum& sum, Type type, cudaStream_t stream) {
  if (sum.count == 0) return cudaSuccess;
  switch (type) {
    case Type::f64: return launch_sum<double>(sum, stream);
    case Type::f32: return launch_sum<float>(sum, stream);
    case Type::f16: return launch_sum<F16>(sum, stream);
    case Type::bf16: return launch_sum<BF16>(sum, stream);
    case Type::byte: break;
  }
  return cudaErrorInvalidValue;
}

cudaError_t load_kernels() {
  for (const CopyVariant& variant : kCopyVariants) {
    for (const auto load_one : variant.loads) {
      if (const cudaError_t status = load_one(); status != cudaSuccess) return status;
    }
  }
  for (const auto load_one :
       {load<SumKernel<double>>, load<SumKernel<float>>, load<SumKernel<F16>>, load<SumKernel<BF16>>}) {
    if (const cudaError_t status = load_one(); status != cudaSuccess) return status;
  }
  return cudaSuccess;
}

}  // namespace gradsync::kernels
