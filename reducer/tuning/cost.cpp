#include "reducer/tuning/cost.hpp"

#include <algorithm>
#include <cmath>

#include "comm/base/reject.hpp"
#include "cuda_kernels/quantization.hpp"
#include "reducer/buckets/options.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/tuning/scaling.hpp"

namespace gradsync {
namespace detail {
namespace {

constexpr std::size_t kMaxTimes = 256;

bool is_over_mpi(const CostModel& costs, const Scenario& scenario) {
  const auto links = measurements_of(costs, scenario.ranks > scenario.ranks_per_host);
  return !links.empty() && links[0]->over_mpi;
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

std::vector<const Link*> measurements_of(const CostModel& costs, bool between_hosts) {
  std::vector<const Link*> links;
  if (const auto& first = between_hosts ? costs.between_hosts : costs.within_host) links.push_back(&*first);
  for (const Link& link : costs.other_sizes) {
    if ((link.hosts > 1) == between_hosts) links.push_back(&link);
  }
  for (const Link* link : links) check_link(*link);
  return links;
}

Curve allreduce_curve(const CostModel& costs, const Scenario& scenario) {
  if (scenario.ranks < 1 || scenario.ranks > limits::kRanks || scenario.ranks_per_host < 1) {
    reject("there must be 1 to {} ranks and at least 1 for each host, not {} and {}", limits::kRanks, scenario.ranks,
           scenario.ranks_per_host);
  }
  if (scenario.ranks == 1) return Curve({{0, 0}, {1, 0}});
  const int local = std::min(scenario.ranks, scenario.ranks_per_host);
  const int hosts = (scenario.ranks + local - 1) / local;
  const auto within_host = measurements_of(costs, false);
  const auto between_hosts = measurements_of(costs, true);
  if (hosts == 1) {
    if (within_host.empty()) reject("{} ranks share a host, but the cost model has no link within one", local);
    return curve_at(within_host, {local, 1}, scenario.outlook);
  }
  if (between_hosts.empty()) {
    reject("{} ranks need several hosts of {}, but the cost model has no link between hosts", scenario.ranks, local);
  }
  // Both links carry their data at once, so the slower one decides.
  Curve between = curve_at(between_hosts, {scenario.ranks, hosts}, scenario.outlook);
  if (within_host.empty() || local == 1) return between;
  return slower_of(between, curve_at(within_host, {local, 1}, scenario.outlook));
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
  // An allreduce is a reduce-scatter and an allgather, which cost alike.
  return allreduce_curve(costs, scenario).stretched(1 / traffic, options.sharded ? 0.5 : 1);
}

}  // namespace detail

void merge_cost_models(CostModel& model, const CostModel& more) {
  CostModel merged;
  for (const bool between_hosts : {false, true}) {
    std::vector<const Link*> links = detail::measurements_of(model, between_hosts);
    std::ranges::copy(detail::measurements_of(more, between_hosts), std::back_inserter(links));
    const auto size_of_job = [](const Link* link) { return std::pair(link->hosts, link->ranks); };
    std::ranges::stable_sort(links, std::greater(), size_of_job);
    for (std::size_t i = 1; i < links.size(); ++i) {
      if (size_of_job(links[i]) == size_of_job(links[i - 1]) || (between_hosts && links[i]->hosts == 1)) {
        detail::reject("this link has been given already, as {:?}; further measurements must be of other sizes of job",
                       links[i - 1]->source);
      }
      if (links[i]->over_mpi != links[0]->over_mpi) detail::reject("a link cannot be measured over both NCCL and MPI");
      merged.other_sizes.push_back(*links[i]);
    }
    if (!links.empty()) (between_hosts ? merged.between_hosts : merged.within_host) = *links[0];
  }
  model = std::move(merged);
}

Link link_of(double latency_us, double gigabytes_per_second) {
  if (!detail::within(latency_us, 0, 1e9) || !detail::within(gigabytes_per_second, 1e-6, 1e9)) {
    detail::reject("link_of: {} microseconds and {} GB/s are not a valid latency and bandwidth", latency_us,
                   gigabytes_per_second);
  }
  return {.times = {{0, latency_us}, {1e9, latency_us + (1e6 / gigabytes_per_second)}},
          .source = fmt::format("{:g} us and {:g} GB/s", latency_us, gigabytes_per_second)};
}

}  // namespace gradsync
