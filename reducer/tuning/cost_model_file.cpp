// Reads and writes cost model files. The reader also recognises benchmark output, and fits a cost model to that.
#include "comm/base/reject.hpp"
#include "reducer/files/document.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/tuning/cost.hpp"
#include "reducer/tuning/nccl_log.hpp"

namespace gradsync {
namespace detail {
namespace {

constexpr const char* kCostModelFormat = "gradsync-cost-model";

Link parse_link(const json::Value& object) {
  const std::string backend = json::optional_text(object, "backend");
  if (!backend.empty() && backend != "nccl" && backend != "mpi") {
    json::reject_value(R"("backend")", R"("nccl" or "mpi")", backend);
  }
  const auto parse_time = [](const json::Value& time) {
    return AllreduceTime{json::number(time, "size_bytes"), json::number(time, "time_us")};
  };
  Link link{.ranks = static_cast<int>(json::integer(object, "ranks", 1, limits::kRanks)),
            .hosts = static_cast<int>(json::integer(object, "hosts", 1, limits::kRanks)),
            .times = json::read_entries(object, "times", parse_time),
            .noise = json::find(object, "noise") == nullptr ? 0 : json::number(object, "noise"),
            .source = json::optional_text(object, "source"),
            .over_mpi = backend == "mpi"};
  check_link(link);
  return link;
}

nlohmann::ordered_json link_json(const Link& link) {
  auto times = nlohmann::ordered_json::array();
  for (const auto& [size_bytes, time_us] : link.times)
    times.push_back({{"size_bytes", size_bytes}, {"time_us", time_us}});
  return {{"source", link.source}, {"backend", link.over_mpi ? "mpi" : "nccl"},
          {"ranks", link.ranks},   {"hosts", link.hosts},
          {"noise", link.noise},   {"times", times}};
}

CostModel parse_cost_model_file(const json::Value& document) {
  check_format(document, kCostModelFormat, 2);
  const auto link_at = [&](const char* key) -> std::optional<Link> {
    if (json::find(document, key) == nullptr) return std::nullopt;
    return json::read_member(document, key, parse_link);
  };
  CostModel cost_model{link_at("within_host"), link_at("between_hosts")};
  if (!cost_model.within_host && !cost_model.between_hosts)
    reject(R"(it has neither "within_host" nor "between_hosts")");
  if (json::integer(document, "version", 1, 2) == 1 || json::find(document, "other_sizes") == nullptr)
    return cost_model;
  merge_cost_models(cost_model, {.other_sizes = json::read_entries(document, "other_sizes", parse_link)});
  return cost_model;
}

CostModel parse_cost_model(std::string_view text, const BenchmarkOptions& options) {
  const auto has = [&](std::string_view words) { return text.find(words) != std::string_view::npos; };
  if (has(R"("gradsync-trace")")) reject("it is a trace, and not a cost model");
  const bool is_bench = has(R"("gradsync-bench")");
  if (!is_bench && !has(R"("gradsync-cost-model")")) {
    if (has(R"("alg_bw")")) return fit(nccl_log::sweeps_of({nccl_log::parse_json(text)}, options));
    const auto tables = nccl_log::parse_text(text);
    if (!tables.empty()) return fit(nccl_log::sweeps_of(tables, options));
    if (text[text.find_first_not_of(" \t\r\n")] != '{') {
      reject(
          "it is neither a cost model, nor JSON from `gradsync bench --json`, nor a log of nccl-tests with any "
          "results");
    }
  }
  if (options.ranks || options.hosts) reject("--model-ranks and --model-hosts are only for the output of nccl-tests");
  if (is_bench) return fit(chosen_runs(bench_sweeps(text), options));
  if (options.run) reject("--model-run is only for the output of a benchmark");
  return parse_cost_model_file(json::parse(text));
}

}  // namespace
}  // namespace detail

CostModel read_cost_model(const std::string& path, const BenchmarkOptions& options) {
  return detail::interpret_file(path, [&](std::string_view text) { return detail::parse_cost_model(text, options); });
}

std::string format_cost_model(const CostModel& cost_model) {
  CostModel model;
  merge_cost_models(model, cost_model);
  // An earlier release can still read a model that has one measurement of each link.
  nlohmann::ordered_json document{{"format", detail::kCostModelFormat}, {"version", model.other_sizes.empty() ? 1 : 2}};
  if (model.within_host) document["within_host"] = detail::link_json(*model.within_host);
  if (model.between_hosts) document["between_hosts"] = detail::link_json(*model.between_hosts);
  for (const Link& link : model.other_sizes) document["other_sizes"].push_back(detail::link_json(link));
  return detail::format_document(document);
}

}  // namespace gradsync
