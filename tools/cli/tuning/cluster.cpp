#include "tools/cli/tuning/cluster.hpp"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <ranges>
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
constexpr const char* kAssumed = "an assumed ";

/// Within a host, the costs lie between those of PCIe and of the fastest NVLink. Between hosts, they lie between those
/// of one adapter of 25 Gbit/s and of eight of 400 Gbit/s.
Link assumed_link(bool between_hosts, Outlook outlook) {
  const std::array within{link_of(10, 200), link_of(5, 800), link_of(20, 10)};
  const std::array between{link_of(20, 25), link_of(10, 400), link_of(50, 3)};
  Link link = (between_hosts ? between : within).at(static_cast<std::size_t>(outlook));
  link.source = kAssumed + link.source;
  return link;
}

bool is_assumed(const std::optional<Link>& link) { return link && link->source.starts_with(kAssumed); }

/// Returns the measurements of a link, from the smallest job to the largest.
std::vector<Link> all_of(const CostModel& costs, bool between_hosts) {
  std::vector<Link> links;
  for (const Link& link : costs.other_sizes | std::views::reverse) {
    if ((link.hosts > 1) == between_hosts) links.push_back(link);
  }
  if (const auto& largest = between_hosts ? costs.between_hosts : costs.within_host) links.push_back(*largest);
  return links;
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
  merge_cost_models(known_, {link_from(options.within_host), link_from(options.between_hosts)});
  for (const auto& [path, settings] : options.cost_files) {
    CostModel costs = read_cost_model(path, settings);
    // A saved assumption is no measurement.
    for (std::optional<Link>* link : {&costs.within_host, &costs.between_hosts}) {
      if (is_assumed(*link)) link->reset();
    }
    warn_of_small_sizes(costs, path);
    try {
      if (options.within_host.gigabytes_per_second && costs.within_host)
        throw UsageError("this link has been given already, by --bandwidth");
      merge_cost_models(known_, costs);
    } catch (const UsageError& error) {
      throw BadInput(fmt::format("{}: {}", path, error.what()));
    }
  }

  int per_host = std::max(kDefaultRanksPerHost, known_.within_host ? known_.within_host->ranks : 0);
  if (const auto& link = known_.between_hosts; link && link->hosts > 1) per_host = link->ranks / link->hosts;
  scenario_ = {.ranks_per_host = options.ranks_per_host.value_or(per_host),
               .time_scale = options.time_scale,
               .options = {.sharded = options.sharded, .wire_dtype = options.wire_dtype}};
  ReducerOptions& chosen = scenario_.options;
  options.buckets.apply_to(chosen);
  if (!options.buckets.plan.empty()) chosen.plan = read_plan(options.buckets.plan, trace.parameters);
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

CostModel Cluster::costs(int ranks, Outlook outlook) const {
  const int per_host = scenario(ranks).ranks_per_host;
  const bool has_network = ranks > per_host;
  CostModel used = known_;
  std::erase_if(used.other_sizes, [&](const Link& link) { return link.hosts > 1 ? !has_network : per_host == 1; });
  if (!has_network) used.between_hosts.reset();
  if (has_network && per_host == 1) used.within_host.reset();
  auto& needed = has_network ? used.between_hosts : used.within_host;
  if (!needed) needed = assumed_link(has_network, outlook);
  return used;
}

std::vector<int> Cluster::rank_counts(std::vector<int> otherwise) const {
  if (!options_.ranks.empty()) return options_.ranks;
  if (!options_.hosts) return otherwise;
  const std::int64_t ranks = std::int64_t{*options_.hosts} * scenario_.ranks_per_host;
  if (ranks > kMaxPredictedRanks)
    throw BadInput(fmt::format("--hosts: that makes {} ranks, more than the limit of {}", ranks, kMaxPredictedRanks));
  return {static_cast<int>(ranks)};
}

Forecast Cluster::forecast(int ranks, const std::optional<Plan>& plan) const {
  Scenario chosen = scenario(ranks);
  if (plan) chosen.options.plan = plan;
  const auto predict_for = [&](Outlook outlook) {
    chosen.outlook = outlook;
    return predict(trace_, costs(ranks, outlook), chosen);
  };
  const CostModel used = costs(ranks);
  return {ranks,
          (ranks + chosen.ranks_per_host - 1) / chosen.ranks_per_host,
          predict_for(Outlook::likely),
          predict_for(Outlook::best),
          predict_for(Outlook::worst),
          is_assumed(used.between_hosts) || (!used.between_hosts && is_assumed(used.within_host))};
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
    for (const bool between_hosts : {false, true}) {
      std::vector<std::string> sources;
      for (const Link& link : all_of(used, between_hosts)) sources.push_back(printable(link.source));
      if (sources.empty()) continue;
      parts.insert(
          fmt::format("{}, {}", between_hosts ? "between hosts" : "within a host", fmt::join(sources, ", and ")));
    }
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

std::string Cluster::next_measurement(const std::vector<Forecast>& forecasts) {
  if (std::ranges::all_of(forecasts, &Forecast::is_measured)) return "";
  // A measurement of the largest job also narrows the ranges between it and those that there are.
  const Forecast& largest =
      *std::ranges::max_element(forecasts, {}, [](const Forecast& one) { return one.is_measured() ? 0 : one.ranks; });
  const std::string job =
      fmt::format("{} ranks on {}", largest.ranks, counted(static_cast<std::uint64_t>(largest.hosts), "host"));
  return fmt::format(
      "{} narrow the range, run `gradsync bench -e 256M --json` or nccl-tests' `all_reduce_perf -b 8 -e 256M -f 2` "
      "with {}, or as near to that as you can, and add its output with --model.",
      largest.is_assumed ? "The costs are assumed, and not measured. To" : "To", job);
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
