#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/common/job_options.hpp"

namespace gradsync::cli {

enum class Collective : std::uint8_t { allreduce, reduce_scatter, allgather, broadcast, barrier };
inline constexpr std::array kCollectiveNames{"allreduce", "reduce-scatter", "allgather", "broadcast", "barrier"};

enum class BenchMode : std::uint8_t { collectives, trace, kernels, launch };
inline constexpr std::array kBenchModeNames{"collectives", "trace", "kernels", "launch"};

struct BenchOptions : JobOptions {
  BenchMode mode = BenchMode::collectives;
  /// A run is `iterations` calls in a row. The median over the runs is reported.
  std::size_t runs = 5;
  std::size_t iterations = 20;
  std::size_t warmup_iterations = 5;

  std::vector<Collective> collectives{Collective::allreduce};
  std::size_t min_bytes = 8;
  std::size_t max_bytes = std::size_t{32} << 20;
  std::size_t factor = 4;
  DType dtype = DType::f32;
  bool own_memory = false;

  std::vector<std::string> traces;
  Storage storage = Storage::views;
  std::optional<DType> wire_dtype;
};

}  // namespace gradsync::cli
