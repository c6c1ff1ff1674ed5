#include "reducer/tuning/sweep.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "reducer/tuning/cost.hpp"

namespace gradsync::detail {
namespace {

constexpr double kMinSweptBytes = 1 << 20;

double upper_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

std::string placement_of(const Sweep& sweep) {
  return fmt::format("{} ranks on {} host{}", sweep.ranks, sweep.hosts, sweep.hosts == 1 ? "" : "s");
}

/// Whether two runs measured the same link. The largest common size must agree closely; small sizes are noisy, so only
/// their median difference counts. Runs with too few common sizes differ, unless the second has a single size.
bool is_repeat(const Sweep& first, const Sweep& second) {
  constexpr double kLargestMayDiffer = 0.05;
  constexpr double kMedianMayDiffer = 0.15;
  if (first.over_mpi != second.over_mpi) return false;
  std::vector<double> differences;
  std::optional<double> at_largest;
  for (const auto& [size_bytes, time_us] : second.times_us) {
    const auto same = first.times_us.find(size_bytes);
    if (same == first.times_us.end()) continue;
    differences.push_back(std::abs((time_us / same->second) - 1));
    if (size_bytes >= kMinSweptBytes) at_largest = differences.back();
  }
  const bool several = differences.size() >= 3;
  if (at_largest > kLargestMayDiffer || (several && upper_median(differences) > kMedianMayDiffer)) return false;
  return several || at_largest.has_value() || second.times_us.size() == 1;
}

[[noreturn]] void reject_several(const std::vector<Sweep>& sweeps) {
  constexpr std::size_t kMaxListed = 12;
  std::string listed;
  for (std::size_t i = 0; i < std::min(sweeps.size(), kMaxListed); ++i) {
    const auto& [size_bytes, time_us] = *sweeps[i].times_us.rbegin();
    listed += fmt::format("\n  {}: {}, {:.0f} bytes in {:.1f} us", i + 1, placement_of(sweeps[i]), size_bytes, time_us);
  }
  reject("it has {} allreduce runs that differ; choose one with --model-run N{}{}", sweeps.size(), listed,
         sweeps.size() > kMaxListed ? "\n  ..." : "");
}

Link fit_link(const Sweep& sweep) {
  const double min_bytes = sweep.times_us.begin()->first;
  const double max_bytes = sweep.times_us.rbegin()->first;
  if (max_bytes < kMinSweptBytes || min_bytes * 16 > max_bytes) {
    reject(
        "its allreduces, of {:.0f} to {:.0f} bytes, do not span enough sizes to tell latency from bandwidth; give the "
        "whole output of a run with -b 8 -e 256M -f 2",
        min_bytes, max_bytes);
  }
  Link link{.ranks = sweep.ranks,
            .hosts = sweep.hosts,
            .noise = upper_median(sweep.spreads),
            .source = fmt::format("{} with {}", sweep.origin, placement_of(sweep)),
            .over_mpi = sweep.over_mpi};
  // A sweep in small steps is thinned to about six sizes for each doubling, and still ends at its largest.
  for (const auto& [size_bytes, time_us] : sweep.times_us) {
    const bool far_enough = link.times.empty() || size_bytes > 1.12 * link.times.back().size_bytes;
    if (far_enough) link.times.push_back({size_bytes, time_us});
  }
  link.times.back() = {max_bytes, sweep.times_us.rbegin()->second};
  check_link(link);
  return link;
}

}  // namespace

CostModel fit(const std::vector<Sweep>& sweeps) {
  std::map<std::pair<int, int>, Sweep> by_size;
  for (const Sweep& sweep : sweeps) {
    const auto [kept, is_first] = by_size.try_emplace({sweep.ranks, sweep.hosts}, sweep);
    if (!is_first && !is_repeat(kept->second, sweep)) reject_several(sweeps);
    kept->second.times_us.insert(sweep.times_us.begin(), sweep.times_us.end());
  }
  CostModel all;
  for (const auto& [size, sweep] : by_size) all.other_sizes.push_back(fit_link(sweep));
  merge_cost_models(all, {});
  return all;
}

}  // namespace gradsync::detail
