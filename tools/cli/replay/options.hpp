#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/cli/common/job_options.hpp"

#include "tools/cli/common/bucket_options.hpp"

namespace gradsync::cli {

enum class Compute : std::uint8_t { sleep, spin, none };

struct ReplayOptions : JobOptions {
  std::vector<std::string> traces;
  Storage storage = Storage::views;
  Compute compute = Compute::sleep;
  double time_scale = 1;
  /// The number of timed steps. If unset, the trace plays once with no warm-up.
  std::optional<std::size_t> steps;
  std::size_t warmup = 2;
  BucketOptions buckets;
  bool deterministic = false;
  std::optional<DType> wire_dtype;
  bool sharded = false;
  ShardRule shard_rule = ShardRule::elements;
  bool overlap_forward = false;
  bool comm_hook = false;
  std::string dump;
  std::string timeline;
  std::string report;

  [[nodiscard]] bool wants_timeline() const { return !timeline.empty() || !report.empty(); }
};

}  // namespace gradsync::cli
