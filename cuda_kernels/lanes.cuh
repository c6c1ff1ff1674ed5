// Vectorised loads and stores. A *run* is a group of adjacent elements (its lanes) that moves in 128-bit accesses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define GRADSYNC_ANYWHERE __host__ __device__ __forceinline__

#ifdef __CUDA_ARCH__
#define GRADSYNC_UNROLL _Pragma("unroll")
#define GRADSYNC_NO_UNROLL _Pragma("unroll 1")
#define GRADSYNC_ASSUME_GLOBAL(pointer) __builtin_assume(__isGlobal(pointer))
#else
#define GRADSYNC_UNROLL
#define GRADSYNC_NO_UNROLL
#define GRADSYNC_ASSUME_GLOBAL(pointer) static_cast<void>(pointer)
#endif

namespace gradsync::kernels {

inline constexpr std::size_t kVectorBytes = sizeof(uint4);
inline constexpr unsigned kBlockThreads = 256;

// These are plain bits, in place of __half and __nv_bfloat16, so that an array of them can be copied as one vector.
enum class F16 : std::uint16_t {};
enum class BF16 : std::uint16_t {};

/// The type that arithmetic on `T` is done in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
GRADSYNC_ANYWHERE Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, F16>) {
    return __half2float(__half_raw{static_cast<std::uint16_t>(value)});
  } else if constexpr (std::is_same_v<T, BF16>) {
    return __bfloat162float(__nv_bfloat16_raw{static_cast<std::uint16_t>(value)});
  } else {
    return value;
  }
}

template <class T>
GRADSYNC_ANYWHERE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, F16>) {
    return F16{static_cast<__half_raw>(__float2half_rn(value)).x};
  } else if constexpr (std::is_same_v<T, BF16>) {
    return BF16{static_cast<__nv_bfloat16_raw>(__float2bfloat16_rn(value)).x};
  } else {
    return value;
  }
}

/// Multiplies with a rounding of its own. nvcc would otherwise fuse it into an FMA, and differ from the host's bits.
template <class T>
GRADSYNC_ANYWHERE T unfused_product(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, double>) {
    return __dmul_rn(a, b);
  } else {
    return __fmul_rn(a, b);
  }
#else
  return a * b;
#endif
}

GRADSYNC_ANYWHERE std::size_t misalignment(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % kVectorBytes;
}

/// An array cut into a head, whole runs of `Lanes` elements that start on a 128-bit boundary, and a tail.
template <std::size_t Lanes>
struct Runs {
  template <class T>
  GRADSYNC_ANYWHERE Runs(const T* data, std::size_t count)
      : head(std::min(count, (kVectorBytes - misalignment(data)) % kVectorBytes / sizeof(T))),
        whole((count - head) / Lanes),
        edges(count - (whole * Lanes)) {}

  [[nodiscard]] GRADSYNC_ANYWHERE std::size_t start_of(std::size_t run) const { return head + (run * Lanes); }
  /// The elements of the head and the tail are numbered together, from 0 to `edges`.
  [[nodiscard]] GRADSYNC_ANYWHERE std::size_t edge(std::size_t index) const {
    return index < head ? index : index + (whole * Lanes);
  }

  std::size_t head;
  std::size_t whole;
  std::size_t edges;
};

/// Loads one run. Runs are aligned to the destination, so a source with another alignment is read element by element.
template <std::size_t Lanes, class T>
GRADSYNC_ANYWHERE std::array<T, Lanes> load_lanes(const T* from) {
  GRADSYNC_ASSUME_GLOBAL(from);
  std::array<T, Lanes> lanes{};
  if constexpr (Lanes == 1) {
    lanes[0] = *from;
  } else if (misalignment(from) == 0) {
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < sizeof(lanes) / kVectorBytes; ++i) {
#ifdef __CUDA_ARCH__
      const uint4 vector = reinterpret_cast<const uint4*>(from)[i];
#else
      uint4 vector;  // g++ 12 would merge an aligned load with the branch below, and keep the alignment
      memcpy(&vector, from + (i * kVectorBytes / sizeof(T)), kVectorBytes);
#endif
      memcpy(&lanes[i * kVectorBytes / sizeof(T)], &vector, kVectorBytes);
    }
  } else {
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < Lanes; ++i) lanes[i] = from[i];
  }
  return lanes;
}

template <std::size_t Lanes, class T>
GRADSYNC_ANYWHERE void store_lanes(const std::array<T, Lanes>& lanes, T* to) {
  GRADSYNC_ASSUME_GLOBAL(to);
  if constexpr (Lanes == 1) {
    *to = lanes[0];
  } else {
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < sizeof(lanes) / kVectorBytes; ++i) {
      uint4 vector;
      memcpy(&vector, &lanes[i * kVectorBytes / sizeof(T)], kVectorBytes);
#ifdef __CUDA_ARCH__
      __stwb(reinterpret_cast<uint4*>(to) + i, vector);  // nvcc splits a plain assignment into narrow stores
#else
      reinterpret_cast<uint4*>(to)[i] = vector;
#endif
    }
  }
}

/// A thread's blockIdx.x, gridDim.x and threadIdx.x, passed as values so that a kernel's body also runs on the host.
struct Thread {
  std::size_t block;
  std::size_t blocks;
  std::size_t index;
};

}  // namespace gradsync::kernels
