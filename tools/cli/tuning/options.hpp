#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/buffer.hpp>
#include <gradsync/planning.hpp>

namespace gradsync::cli {

inline constexpr int kMostPredictedRanks = 16'384;

enum class Question : std::uint8_t { inspect, tune, predict };

struct LinkOptions {
  std::optional<double> latency_us;
  std::optional<double> gigabytes_per_second;
};

struct ModelFile {
  std::string path;
  BenchmarkOptions options;
};

/// Of the commands that answer from a trace and a cost model, with no ranks of their own.
struct PlanningOptions {
  Question question = Question::inspect;
  std::vector<std::string> traces;

  std::vector<ModelFile> models;
  LinkOptions within_host;
  LinkOptions between_hosts;

  std::vector<int> ranks;
  std::optional<int> hosts;
  std::optional<int> ranks_per_host;
  double time_scale = 1;
  std::optional<std::size_t> bucket_bytes;
  std::string plan;
  std::optional<DType> wire_dtype;
  bool sharded = false;

  std::string output;
  std::string saved_model;
  std::string report;
  bool json = false;

  [[nodiscard]] std::vector<std::string> inputs() const {
    std::vector<std::string> all = traces;
    for (const ModelFile& model : models) all.push_back(model.path);
    all.push_back(plan);
    return all;
  }
};

}  // namespace gradsync::cli
