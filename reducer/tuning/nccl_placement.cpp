#include "reducer/tuning/nccl_log.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "reducer/files/limits.hpp"

namespace gradsync::detail::nccl_log {
namespace {

/// If more world sizes than this fit the bus factor, the search for a unique one is skipped.
constexpr int kMaxCandidates = 256;

double ranks_at(double bus_factor) { return bus_factor < 2 ? std::min(2 / (2 - bus_factor), 1e9) : 1e9; }

/// The world sizes whose allreduce is consistent with a bus factor. The range is empty if `min > max`.
struct RankRange {
  [[nodiscard]] bool contains(int ranks) const { return ranks >= min && ranks <= max; }

  int min = 0;
  int max = 0;
};

std::string describe(const RankRange& range) {
  if (range.min == range.max) return fmt::format("{} ranks", range.min);
  if (range.max == limits::kRanks) return fmt::format("{} ranks or more", range.min);
  return fmt::format("{} to {} ranks", range.min, range.max);
}

}  // namespace

Placement::Placement(const DeviceList& devices) : ranks_(devices.ranks), is_truncated_(devices.is_truncated) {
  keep_one_job();
  std::ranges::stable_sort(ranks_, {}, &ListedRank::rank);
  ranks_.erase(std::ranges::unique(ranks_, {}, &ListedRank::rank).begin(), ranks_.end());
  keep_one_group();
}

// Built without MPI, nccl-tests makes each process a job of its own, whose ranks are its device numbers. Otherwise a
// rank that is listed twice comes from an earlier job that failed before its first row.
void Placement::keep_one_job() {
  std::set<int> seen;
  if (std::ranges::all_of(ranks_, [&](const ListedRank& one) { return seen.insert(one.rank).second; })) return;
  concurrent_jobs_ = std::ranges::all_of(ranks_, [](const ListedRank& one) { return one.rank == one.device; });
  if (concurrent_jobs_) {
    std::erase_if(ranks_, [host = ranks_.back().host](const ListedRank& one) { return one.host != host; });
    return;
  }
  std::size_t last_list = ranks_.size() - 1;
  while (last_list > 0 && ranks_[last_list - 1].rank <= ranks_[last_list].rank) --last_list;
  ranks_.erase(ranks_.begin(), ranks_.begin() + static_cast<std::ptrdiff_t>(last_list));
}

// nccl-tests prints the rows of the first group's communicator only. A shortened list does not show its size.
void Placement::keep_one_group() {
  if (std::ranges::adjacent_find(ranks_, std::not_equal_to(), &ListedRank::group) == ranks_.end()) return;
  if (is_truncated_ || listed() != std::ssize(ranks_)) return ranks_.clear();
  std::erase_if(ranks_, [group = ranks_[0].group](const ListedRank& one) { return one.group != group; });
  for (int rank = 0; ListedRank & one : ranks_) one.rank = rank++;
}

int Placement::ranks(const BusFactor& factor, const BenchmarkOptions& options) const {
  const RankRange range{static_cast<int>(std::ceil(ranks_at(factor.min - 1e-9))),
                        std::min(static_cast<int>(ranks_at(factor.max + 1e-9)), limits::kRanks)};
  if (range.min > range.max) reject("its busbw / algbw is not that of all_reduce_perf on any number of ranks");
  if (options.ranks && !range.contains(*options.ranks)) {
    reject("--model-ranks is {}, but its busbw / algbw is that of {}", *options.ranks, describe(range));
  }
  if (options.ranks) return *options.ranks;
  if (listed() > range.max) {
    reject(
        "it lists {} ranks, but its busbw / algbw is that of {}; if the list is another run's, give --model-ranks and "
        "--model-hosts",
        listed(), describe(range));
  }
  if (range.min == range.max) return range.min;

  std::vector<int> candidates;
  int max = range.max;
  if (!is_truncated_ && range.contains(listed())) {
    // Assume that the list is complete, unless a few more ranks would fill its last host.
    if (!even_host_counts(listed()).empty()) return listed();
    candidates.push_back(listed());
    max = std::min(max, listed() + (listed() / listed_hosts()));
  }
  const int min = std::max(range.min, listed() + static_cast<int>(candidates.size()));
  const bool countable = max - min < kMaxCandidates;
  for (int count = min; countable && count <= max && candidates.size() < 2; ++count) {
    const std::vector<int> host_counts = even_host_counts(count);
    const bool possible = options.hosts ? std::ranges::count(host_counts, *options.hosts) > 0 : !host_counts.empty();
    if (possible) candidates.push_back(count);
  }
  if (countable && candidates.size() == 1) return candidates[0];
  reject("its \"Using devices\" list is {}, and its busbw / algbw fits {}; give --model-ranks{}",
         ranks_.empty() ? "missing" : "incomplete", describe(range), options.hosts ? "" : " and --model-hosts");
}

int Placement::hosts(int ranks, const BenchmarkOptions& options) const {
  if (options.hosts && (*options.hosts < 1 || *options.hosts > ranks)) {
    reject("--model-hosts is {}, but the run had {} ranks", *options.hosts, ranks);
  }
  if (options.hosts) return *options.hosts;
  if (listed() == ranks && std::ssize(ranks_) == ranks) return listed_hosts();
  const std::vector<int> counts = listed() > ranks ? std::vector<int>() : even_host_counts(ranks);
  if (counts.size() == 1) return counts[0];
  reject(
      "its \"Using devices\" list is {}, so it does not show how many hosts the {} ranks were on; give --model-hosts",
      ranks_.empty() ? "missing" : "incomplete", ranks);
}

bool Placement::has_device_numbers() const {
  return std::ranges::any_of(ranks_, [](const ListedRank& one) { return one.device > 0; });
}

// Two ranks cannot share a GPU, so a hostname that lists one GPU twice stands for two hosts. That happens when
// containers share a hostname or names were masked. The rule does not apply if all ranks list the same GPU.
int Placement::listed_hosts() const {
  const auto on_another_bus = [&](const ListedRank& one) { return one.bus != ranks_[0].bus; };
  const bool numbered = has_device_numbers() || std::ranges::any_of(ranks_, on_another_bus);
  std::map<std::tuple<std::string_view, int, std::string_view>, int> uses;
  std::map<std::string_view, int> hosts_by_name;
  for (const ListedRank& one : ranks_) {
    const int use = ++uses[{one.host, one.device, one.bus}];
    if (use > 1 && !numbered && !one.bus.empty()) {
      reject("its \"Using devices\" list has the same host and GPU for several ranks; give --model-hosts");
    }
    hosts_by_name[one.host] = std::max(hosts_by_name[one.host], numbered ? use : 1);
  }
  int total = 0;
  for (const auto& [name, count] : hosts_by_name) total += count;
  return total;
}

// Device numbers are no evidence where each rank sees only its own GPU, or where they do not start from 0.
std::vector<int> Placement::even_host_counts(int ranks) const {
  const bool starts_from_0 = ranks_.empty() || ranks_[0].device <= ranks_[0].rank;
  const bool with_devices = has_device_numbers() && starts_from_0;
  std::vector<int> counts;
  for (int hosts = 1; hosts <= ranks; ++hosts) {
    if (ranks % hosts != 0) continue;
    if (fits(ranks, hosts, true, with_devices) || fits(ranks, hosts, false, with_devices)) counts.push_back(hosts);
  }
  return counts;
}

bool Placement::fits(int ranks, int hosts, bool in_blocks, bool with_devices) const {
  const int each = ranks / hosts;
  std::map<int, std::string_view> name_by_host;
  std::map<std::string_view, int> host_by_name;
  return std::ranges::all_of(ranks_, [&](const ListedRank& one) {
    const int host = in_blocks ? one.rank / each : one.rank % hosts;
    if (name_by_host.try_emplace(host, one.host).first->second != one.host) return false;
    if (with_devices && one.device != (in_blocks ? one.rank % each : one.rank / hosts)) return false;
    return host_by_name.try_emplace(one.host, host).first->second == host;
  });
}

}  // namespace gradsync::detail::nccl_log
