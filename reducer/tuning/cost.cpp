#include "reducer/tuning/cost.hpp"

#include <algorithm>
#include <cmath>

#include "comm/base/reject.hpp"
#include "cuda_kernels/quantization.hpp"
#include "reducer/buckets/options.hpp"
#include "reducer/files/limits.hpp"

namespace gradsync {
namespace detail {
namespace {

constexpr std::size_t kMaxTimes = 256;

/// Fits a curve to a link's measured times. Noise only adds time, so each time is first lowered to the smallest one
/// measured at any larger size. The line through the first and last points then gives latency and bandwidth. No point
/// may lie below that line: a benchmark reuses its buffer, so sizes that fit in a cache look faster than real buckets.
Curve measured_curve(const Link& link) {
  std::vector<AllreduceTime> times = link.times;
  for (std::size_t i = times.size() - 1; i-- > 0;) times[i].time_us = std::min(times[i].time_us, times[i + 1].time_us);
  const AllreduceTime first = times.front();
  const AllreduceTime last = times.back();
  const double per_byte_us = std::max(0.0, last.time_us - first.time_us) / (last.size_bytes - first.size_bytes);
  const double latency_us = std::max(0.0, first.time_us - (per_byte_us * first.size_bytes));
  std::vector<AllreduceTime> knots{{0, latency_us}};
  for (const auto& [size_bytes, time_us] : times) {
    if (size_bytes == 0) continue;
    knots.push_back({size_bytes, std::max({time_us, knots.back().time_us, latency_us + (per_byte_us * size_bytes)})});
  }
  knots.push_back({2 * last.size_bytes, knots.back().time_us + (per_byte_us * last.size_bytes)});
  return Curve(std::move(knots));
}

/// Scales a link's curve to another world size n: latency as log2(n), like a tree; the rest as 1 - 1/n, like a ring.
Curve curve_for(const Link& link, int ranks) {
  check_link(link);
  const auto share = [](int count) { return 1 - (1.0 / count); };
  std::vector<AllreduceTime> knots = measured_curve(link).knots();
  const double latency_us = knots.front().time_us;
  for (AllreduceTime& knot : knots) {
    knot.time_us = (latency_us * std::log2(ranks) / std::log2(link.ranks)) +
                   ((knot.time_us - latency_us) * share(ranks) / share(link.ranks));
  }
  return Curve(std::move(knots));
}

Curve slower_of(const Curve& a, const Curve& b) {
  std::vector<AllreduceTime> knots = a.knots();
  knots.insert(knots.end(), b.knots().begin(), b.knots().end());
  // Two huge sizes make the last segment that of the steeper curve.
  knots.insert(knots.end(), {{0x1p50, 0}, {0x1p51, 0}});
  std::ranges::sort(knots, {}, &AllreduceTime::size_bytes);
  knots.erase(std::ranges::unique(knots, {}, &AllreduceTime::size_bytes).begin(), knots.end());
  const auto lead_us = [&](double size_bytes) { return a(size_bytes) - b(size_bytes); };
  std::vector<AllreduceTime> slower;
  const auto add = [&](double size_bytes) { slower.push_back({size_bytes, std::max(a(size_bytes), b(size_bytes))}); };
  double from = 0;
  for (const AllreduceTime& knot : knots) {
    const double to = knot.size_bytes;
    if (lead_us(from) * lead_us(to) < 0) {
      const double crossing = from + ((to - from) * lead_us(from) / (lead_us(from) - lead_us(to)));
      if (crossing > from && crossing < to) add(crossing);
    }
    add(from = to);
  }
  return Curve(std::move(slower));
}

bool is_over_mpi(const CostModel& costs, const Scenario& scenario) {
  const std::optional<Link>& link = scenario.ranks > scenario.ranks_per_host ? costs.between_hosts : costs.within_host;
  return link && link->over_mpi;
}

/// Returns how many bytes the 8-bit wire puts on the slowest link for each code, where an allreduce would put one. Its
/// ranks do not sum within a host first, so all of a host's ranks send whole gradients over the network.
double eight_bit_traffic(const CostModel& costs, const Scenario& scenario) {
  constexpr double kWithScales = 1 + (4.0 / kernels::kBlockElements);
  if (scenario.ranks <= scenario.ranks_per_host) return kWithScales;
  const double ranks = scenario.ranks;
  const double local = scenario.ranks_per_host;
  // A ring sends (n - 1) / n of the data over the network. Two levels send (h - 1) / h of it, as each rank does here.
  return kWithScales * local * (is_over_mpi(costs, scenario) ? 1 : (ranks - local) / (ranks - 1));
}

}  // namespace

double Curve::slope(std::size_t index) const {
  index = std::min(index, knots_.size() - 2);
  return (knots_[index + 1].time_us - knots_[index].time_us) /
         (knots_[index + 1].size_bytes - knots_[index].size_bytes);
}

double Curve::operator()(double size_bytes) const {
  const auto knot = std::ranges::upper_bound(knots_, size_bytes, {}, &AllreduceTime::size_bytes) - 1;
  return knot->time_us + (slope(static_cast<std::size_t>(knot - knots_.begin())) * (size_bytes - knot->size_bytes));
}

void check_link(const Link& link) {
  if (link.ranks < 2) reject(R"(a link needs at least 2 ranks, but "ranks" is {})", link.ranks);
  if (link.hosts < 1 || link.hosts > link.ranks)
    reject(R"("hosts" is {}, but must be from 1 to the {} ranks)", link.hosts, link.ranks);
  if (link.times.size() < 2 || link.times.size() > kMaxTimes) {
    reject(R"(a link needs 2 to {} sizes, but "times" has {})", kMaxTimes, link.times.size());
  }
  if (!within(link.noise, 0, 1e3)) reject(R"("noise" must be from 0 to 1000, not {})", link.noise);
  double min_bytes = 0;
  for (const auto& [size_bytes, time_us] : link.times) {
    if (!within(size_bytes, min_bytes, 0x1p48) || (size_bytes > 0 && size_bytes < 1)) {
      reject(R"("size_bytes" must ascend from 0 to 2^48, but one is {})", size_bytes);
    }
    if (!within(time_us, 0, 1e15)) reject(R"("time_us" cannot be {} microseconds)", time_us);
    min_bytes = size_bytes + 1;
  }
}

Curve allreduce_curve(const CostModel& costs, const Scenario& scenario) {
  if (scenario.ranks < 1 || scenario.ranks > limits::kRanks || scenario.ranks_per_host < 1) {
    reject("there must be 1 to {} ranks and at least 1 for each host, not {} and {}", limits::kRanks, scenario.ranks,
           scenario.ranks_per_host);
  }
  if (scenario.ranks == 1) return Curve({{0, 0}, {1, 0}});
  const int local = std::min(scenario.ranks, scenario.ranks_per_host);
  if (local == scenario.ranks) {
    if (!costs.within_host) reject("{} ranks share a host, but the cost model has no link within one", local);
    return curve_for(*costs.within_host, local);
  }
  if (!costs.between_hosts) {
    reject("{} ranks need several hosts of {}, but the cost model has no link between hosts", scenario.ranks, local);
  }
  // Both links carry their data at once, so the slower one decides.
  const Curve between = curve_for(*costs.between_hosts, scenario.ranks);
  return costs.within_host && local > 1 ? slower_of(between, curve_for(*costs.within_host, local)) : between;
}

DType wire_type(const CostModel& costs, const Scenario& scenario, DType dtype) {
  if (quantizes(scenario.options) && dtype != DType::f64 && scenario.ranks > 1) return DType::i8;
  const bool at_owner = scenario.ranks == 1 || is_over_mpi(costs, scenario);
  return arithmetic_of(scenario.options).wire_type(dtype, at_owner ? Summation::at_owner : Summation::in_transit);
}

Curve bucket_curve(const CostModel& costs, const Scenario& scenario, DType dtype) {
  const ReducerOptions& options = scenario.options;
  const DType wire = wire_type(costs, scenario, dtype);
  double traffic = static_cast<double>(size_of(wire)) / static_cast<double>(size_of(dtype));
  // Only the reduce-scatter is widened. The allgather that follows it has the gradients' own type.
  if (traffic > 1 && !options.sharded) traffic = (traffic + 1) / 2;
  if (wire == DType::i8) traffic *= eight_bit_traffic(costs, scenario);
  // In shared memory a narrower type saves nothing, because converting reads and writes every gradient as summing does.
  if (scenario.ranks <= scenario.ranks_per_host && is_over_mpi(costs, scenario)) traffic = 1;
  std::vector<AllreduceTime> knots = allreduce_curve(costs, scenario).knots();
  for (AllreduceTime& knot : knots) {
    knot.size_bytes /= traffic;
    // An allreduce is a reduce-scatter and an allgather, which cost alike.
    if (options.sharded) knot.time_us /= 2;
  }
  return Curve(std::move(knots));
}

}  // namespace detail

Link link_of(double latency_us, double gigabytes_per_second) {
  if (!detail::within(latency_us, 0, 1e9) || !detail::within(gigabytes_per_second, 1e-6, 1e9)) {
    detail::reject("link_of: {} microseconds and {} GB/s are not a valid latency and bandwidth", latency_us,
                   gigabytes_per_second);
  }
  return {.times = {{0, latency_us}, {1e9, latency_us + (1e6 / gigabytes_per_second)}},
          .source = fmt::format("{:g} us and {:g} GB/s", latency_us, gigabytes_per_second)};
}

}  // namespace gradsync
