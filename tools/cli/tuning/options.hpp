#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/buffer.hpp>
#include <gradsync/planning.hpp>

#include "tools/cli/common/bucket_options.hpp"

namespace gradsync::cli {

inline constexpr int kMaxPredictedRanks = 16'384;

enum class TuningCommand : std::uint8_t { inspect, tune, predict };

struct LinkOptions {
  std::optional<double> latency_us;
  std::optional<double> gigabytes_per_second;
};

struct CostModelFile {
  std::string path;
  BenchmarkOptions options;
};

/// The options of `inspect`, `tune` and `predict`, which work from a trace and a cost model.
struct TuningOptions {
  TuningCommand command = TuningCommand::inspect;
  std::vector<std::string> traces;

  std::vector<CostModelFile> cost_files;
  LinkOptions within_host;
  LinkOptions between_hosts;

  std::vector<int> ranks;
  std::optional<int> hosts;
  std::optional<int> ranks_per_host;
  double time_scale = 1;
  BucketOptions buckets;
  std::optional<DType> wire_dtype;
  bool sharded = false;

  std::string output;
  std::string saved_costs;
  std::string report;
  bool json = false;

  [[nodiscard]] std::vector<std::string> inputs() const {
    std::vector<std::string> all = traces;
    for (const CostModelFile& file : cost_files) all.push_back(file.path);
    all.push_back(buckets.plan);
    return all;
  }
};

}  // namespace gradsync::cli
