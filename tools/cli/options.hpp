#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tools/cli/bench/options.hpp"
#include "tools/cli/import/import.hpp"
#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

enum class Compute : std::uint8_t { sleep, spin, none };

struct ReplayOptions : JobOptions {
  std::vector<std::string> traces;
  Storage storage = Storage::views;
  Compute compute = Compute::sleep;
  double time_scale = 1;
  /// Without it the trace plays once, with no warm-up.
  std::optional<std::size_t> steps;
  std::size_t warmup = 2;
  std::optional<std::size_t> bucket_bytes;
  bool deterministic = false;
  std::string plan;
  std::string dump;
  std::string timeline;
  std::string report;

  [[nodiscard]] bool draws() const { return !timeline.empty() || !report.empty(); }
};

using Command = std::variant<int, ReplayOptions, BenchOptions, ImportOptions, PlanningOptions>;

/// The options, or an exit status if the arguments have been dealt with (`--help`, `--version`). Throws `BadInput`.
Command parse_arguments(int argc, char** argv);

}  // namespace gradsync::cli
