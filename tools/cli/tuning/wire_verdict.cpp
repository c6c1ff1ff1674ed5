#include "tools/cli/tuning/wire_verdict.hpp"

#include <algorithm>

namespace gradsync::cli {
namespace {

/// The model leaves out the conversions, so a smaller saving than this is none.
constexpr double kLeastSaving = 0.02;

const char* objection_to(DType wire, double saving, const Trace& trace, const CostModel& costs,
                         const Scenario& scenario) {
  const auto narrows = [&](const Parameter& parameter) {
    return parameter.sparse_rows == 0 && parameter.dtype != DType::f64 && size_of(wire) < size_of(parameter.dtype);
  };
  if (std::ranges::none_of(trace.parameters, narrows)) return "it narrows none of these gradients";
  if (saving >= kLeastSaving) return "";
  if (scenario.ranks <= scenario.ranks_per_host) {
    return costs.within_host && costs.within_host->over_mpi ? "within a host, converting costs more than it saves"
                                                            : "within a host, sending takes too little of the step";
  }
  return saving < 0 ? "each rank of a host would send its own gradients over the network, and not the host their sum"
                    : "backward hides the communication already, or latency dominates it";
}

}  // namespace

std::vector<WireVerdict> judge_wires(const Trace& trace, const Cluster& cluster, int ranks) {
  Scenario scenario = cluster.scenario(ranks);
  const CostModel costs = cluster.costs(ranks);
  const DType named = scenario.options.wire_dtype.value_or(DType::f32);
  const auto step_us = [&](std::optional<DType> wire) {
    scenario.options.wire_dtype = wire;
    return predict(trace, costs, scenario).step_us;
  };
  const double plain_us = step_us(std::nullopt);
  std::vector<WireVerdict> verdicts;
  for (const DType wire : named == DType::f32 ? std::vector{DType::bf16, DType::i8} : std::vector{named}) {
    const double saving = plain_us > 0 ? 1 - (step_us(wire) / plain_us) : 0;
    verdicts.push_back({std::string(wire == DType::i8 ? "int8" : name_of(wire)), saving,
                        objection_to(wire, saving, trace, costs, scenario)});
  }
  return verdicts;
}

Json wires_json(const std::vector<WireVerdict>& verdicts) {
  Json wires = Json::object();
  for (const auto& [wire, saving, objection] : verdicts) {
    wires[wire] = {
        {"pays", objection.empty()}, {"saving", saving}, {"why_not", objection.empty() ? Json() : Json(objection)}};
  }
  return wires;
}

}  // namespace gradsync::cli
