#include "tools/cli/tuning/cluster.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <set>
#include <system_error>
#include <utility>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/local_launcher.hpp"
#include "tools/cli/common/memory.hpp"
#include "tools/cli/common/progress.hpp"
#include "tools/cli/common/rank_setup.hpp"
#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

constexpr int kDefaultRanksPerHost = 8;

/// Typical costs of NVLink within a host, or of a 200 Gbit/s network between hosts.
Link assumed_link(bool between_hosts) {
  Link link = between_hosts ? link_of(20, 25) : link_of(10, 200);
  link.source = "an assumed " + link.source;
  return link;
}

void take_link(std::optional<Link>& link, std::optional<Link> given, bool& taken, const std::string& from) {
  if (!given) return;
  if (std::exchange(taken, true))
    throw BadInput(from + ": this link has been given already; give one within a host and one between hosts");
  link = std::move(given);
}

/// Warns if a benchmark stopped at sizes too small to reach the link's full bandwidth.
void warn_of_small_sizes(const CostModel& costs, const std::string& path) {
  constexpr double kEnoughBytes = 16 << 20;
  for (const std::optional<Link>& link : {costs.within_host, costs.between_hosts}) {
    if (!link || link->times.back().size_bytes >= kEnoughBytes) continue;
    print_diagnostic(
        fmt::format("warning: {} stops at {}, so larger buckets get that size's bandwidth; measure with -e 256M", path,
                    format_bytes(link->times.back().size_bytes)));
  }
}

std::optional<Link> link_from(const LinkOptions& given) {
  if (!given.gigabytes_per_second) return std::nullopt;
  return link_of(given.latency_us.value_or(0), *given.gigabytes_per_second);
}

}  // namespace

Cluster::Cluster(const TuningOptions& options, const Trace& trace, CostModel known)
    : options_(options), trace_(trace), known_(std::move(known)) {
  bool within = false;
  bool between = false;
  take_link(known_.within_host, link_from(options.within_host), within, "--bandwidth");
  take_link(known_.between_hosts, link_from(options.between_hosts), between, "--net-bandwidth");
  for (const auto& [path, settings] : options.cost_files) {
    CostModel costs = read_cost_model(path, settings);
    warn_of_small_sizes(costs, path);
    take_link(known_.within_host, std::move(costs.within_host), within, path);
    take_link(known_.between_hosts, std::move(costs.between_hosts), between, path);
  }

  int per_host = std::max(kDefaultRanksPerHost, known_.within_host ? known_.within_host->ranks : 0);
  if (const auto& link = known_.between_hosts; link && link->hosts > 1) per_host = link->ranks / link->hosts;
  scenario_ = {.ranks_per_host = options.ranks_per_host.value_or(per_host),
               .time_scale = options.time_scale,
               .options = {.sharded = options.sharded, .wire_dtype = options.wire_dtype}};
  ReducerOptions& chosen = scenario_.options;
  chosen.bucket_bytes = options.bucket_bytes.value_or(chosen.bucket_bytes);
  chosen.first_bucket_bytes = std::min(chosen.first_bucket_bytes, chosen.bucket_bytes);
  if (!options.plan.empty()) chosen.plan = read_plan(options.plan, trace.parameters);
}

Scenario Cluster::scenario(int ranks) const {
  Scenario scenario = scenario_;
  scenario.ranks = ranks;
  if (options_.hosts && !options_.ranks.empty()) {
    // The HTML report also covers other world sizes. Those use the ranks per host of the last one requested.
    const bool asked = std::ranges::count(options_.ranks, ranks) > 0;
    scenario.ranks_per_host = (asked ? ranks : options_.ranks.back()) / *options_.hosts;
  }
  return scenario;
}

CostModel Cluster::costs(int ranks) const {
  const int per_host = scenario(ranks).ranks_per_host;
  if (ranks <= per_host) return {.within_host = known_.within_host.value_or(assumed_link(false))};
  return {per_host > 1 ? known_.within_host : std::nullopt, known_.between_hosts.value_or(assumed_link(true))};
}

std::vector<int> Cluster::rank_counts(std::vector<int> otherwise) const {
  if (!options_.ranks.empty()) return options_.ranks;
  if (!options_.hosts) return otherwise;
  const std::int64_t ranks = std::int64_t{*options_.hosts} * scenario_.ranks_per_host;
  if (ranks > kMaxPredictedRanks)
    throw BadInput(fmt::format("--hosts: that makes {} ranks, more than the limit of {}", ranks, kMaxPredictedRanks));
  return {static_cast<int>(ranks)};
}

Forecast Cluster::forecast(int ranks) const {
  const Scenario chosen = scenario(ranks);
  return {ranks, (ranks + chosen.ranks_per_host - 1) / chosen.ranks_per_host, predict(trace_, costs(ranks), chosen)};
}

std::vector<Forecast> Cluster::forecasts(const std::vector<int>& rank_counts) const {
  const Progress progress;
  std::vector<Forecast> all;
  for (const int ranks : rank_counts) {
    progress.show(fmt::format("predicting {} ranks", ranks));
    all.push_back(forecast(ranks));
  }
  return all;
}

std::string Cluster::basis(const std::vector<int>& rank_counts) const {
  std::set<std::string, std::greater<>> parts;
  for (const int ranks : rank_counts) {
    const CostModel used = costs(ranks);
    if (used.within_host) parts.insert("within a host, " + printable(used.within_host->source));
    if (used.between_hosts) parts.insert("between hosts, " + printable(used.between_hosts->source));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

std::vector<int> doubling_ranks() {
  std::vector<int> counts{2};
  while (counts.back() < kMaxPredictedRanks) counts.push_back(2 * counts.back());
  return counts;
}

CostModel measure_this_machine(int ranks) {
  if (is_rank(2))
    throw BadInput("to measure, gradsync starts ranks of its own: run it without a launcher, or give --model");
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  const int gpus = gpu_count();
  ranks = std::clamp(std::min(ranks, gpus > 1 ? gpus : CPU_COUNT(&cores)), 2, kDefaultRanksPerHost);
  const Backend backend = choose_backend(Backend::automatic, ranks);
  print_diagnostic(fmt::format("no cost model was given, so measuring {} ranks on this machine", ranks));

  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> report(std::tmpfile());
  if (!report) throw std::system_error(errno, std::generic_category(), "cannot make a temporary file");
  // 256 MiB is larger than any cache.
  const int status =
      launch_ranks(ranks, backend, {"bench", "-b", "1K", "-e", "256M", "-f", "8", "-n", "2", "-w", "1", "--json"},
                   fileno(report.get()));
  if (status > 128) std::exit(status);
  if (status != kSuccess)
    throw std::runtime_error("measuring this machine failed; give --model or --bandwidth instead");
  CostModel costs = read_cost_model(fmt::format("/proc/self/fd/{}", fileno(report.get())));
  if (costs.within_host) costs.within_host->source += ", on this machine";
  return costs;
}

}  // namespace gradsync::cli
