// Carries the measurements of a link over to another size of job.
//
// An allreduce is a pipeline. In a larger job it is deeper, so its latency grows by some factor g, and a message must
// be g times as large to keep it as full. Each link also carries b times as many bytes. So a measured curve t becomes
//
//   t'(size) = g * t(size * b / g),
//
// which for a straight line is g times the latency and 1 / b of the bandwidth. A real curve has a plateau at medium
// sizes, and the formula moves that to larger ones, as happens in real clusters.
//
// What g and b are depends on the algorithm, and on where the time goes, which one measurement does not show. So there
// are two laws, and the truth is taken to lie between them:
//
// - By ranks. Every hop costs the same, so the latency is that of a tree over all n ranks, log n. Large messages take a
//   ring, which sends 1 - 1/n of them over each link.
// - By hosts. Only the network counts, so the latency is that of a tree over the h hosts, log h. A tree sends 1 - 1/h
// of
//   a message, so two hosts can have twice the bandwidth of many. Within one host this law is that of a ring's latency,
//   n - 1, and for shared memory that of one bus for all ranks.
#include "reducer/tuning/scaling.hpp"

#include <cmath>

namespace gradsync::detail {
namespace {

/// Neither law knows of congestion or of a change of protocol. For those, each end of the range moves out by up to this
/// factor, which it reaches two doublings away from the measurement.
constexpr double kMargin = 1.25;

struct Growth {
  double latency = 1;
  double traffic = 1;
};

struct Estimate {
  Curve best;
  Curve likely;
  Curve worst;
};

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

Curve grown(const Curve& curve, Growth growth) {
  return curve.stretched(growth.latency / growth.traffic, growth.latency);
}

Growth tree_growth(int from, int to) {
  return {std::log2(to) / std::log2(from), (1 - (1.0 / to)) / (1 - (1.0 / from))};
}

Growth growth_by_hosts(const Link& link, JobSize job) {
  const Growth by_ranks = tree_growth(link.ranks, job.ranks);
  // Figures that are stated for a network hold for two hosts, and their bus bandwidth for any number.
  if (job.hosts > 1 && link.hosts == 1) return {std::log2(job.hosts), by_ranks.traffic};
  if (job.hosts > 1) return tree_growth(link.hosts, job.hosts);
  const double hops = (job.ranks - 1.0) / (link.ranks - 1.0);
  return {hops, link.over_mpi ? hops : by_ranks.traffic};
}

double margin_between(const Link& link, JobSize job) {
  const double hosts = std::log2(job.hosts) - std::log2(link.hosts);
  const double doublings = std::abs(hosts) + std::abs(std::log2(job.ranks) - std::log2(link.ranks) - hosts);
  return std::pow(kMargin, std::min(doublings / 2, 1.0));
}

Estimate extrapolate(const Link& link, JobSize job) {
  const Curve measured = measured_curve(link);
  if (job == JobSize{link.ranks, link.hosts}) return {measured, measured, measured};
  const Curve by_ranks = grown(measured, tree_growth(link.ranks, job.ranks));
  const Curve by_hosts = grown(measured, growth_by_hosts(link, job));
  const double margin = margin_between(link, job);
  Curve best = faster_of(by_ranks, by_hosts).stretched(1, 1 / margin);
  Curve worst = slower_of(by_ranks, by_hosts).stretched(1, margin);
  // A larger job is not faster than the one that was measured.
  const bool is_larger = job.ranks >= link.ranks && job.hosts >= link.hosts;
  if (is_larger && (link.hosts > 1 || job.hosts == 1)) best = slower_of(best, measured);
  const auto geometric_mean = [](double a, double b) { return std::sqrt(a * b); };
  Curve likely = link.hosts > 1 ? combine(by_ranks, by_hosts, geometric_mean) : by_ranks;
  return {std::move(best), std::move(likely), std::move(worst)};
}

/// The times are linear in the logarithm of the job's size, and the range is what both measurements allow, or at least
/// the margin.
Estimate interpolate(const Link& below, const Link& above, JobSize job) {
  const bool has_same_hosts = below.hosts == above.hosts;
  const auto position = [&](int ranks, int hosts) { return std::log2(has_same_hosts ? ranks : hosts); };
  const double start = position(below.ranks, below.hosts);
  const double share = (position(job.ranks, job.hosts) - start) / (position(above.ranks, above.hosts) - start);
  const auto curve_of = [&](const Link& link) {
    // The job may have another number of ranks on each host.
    const int ranks = has_same_hosts ? link.ranks : link.hosts * ((job.ranks + job.hosts - 1) / job.hosts);
    return extrapolate(link, {ranks, link.hosts}).likely;
  };
  const Curve likely =
      combine(curve_of(below), curve_of(above), [&](double a, double b) { return std::lerp(a, b, share); });
  const Estimate up = extrapolate(below, job);
  const Estimate down = extrapolate(above, job);
  // If the two contradict each other, these change places.
  const Curve floor = slower_of(up.best, down.best);
  const Curve ceiling = faster_of(up.worst, down.worst);
  const double margin = std::min(margin_between(below, job), margin_between(above, job));
  return {faster_of(faster_of(floor, ceiling), likely.stretched(1, 1 / margin)), likely,
          slower_of(slower_of(floor, ceiling), likely.stretched(1, margin))};
}

}  // namespace

Curve curve_at(std::vector<const Link*> measurements, JobSize job, Outlook outlook) {
  // The ranks of a host bring their own adapters, so only the measurements with the nearest number of them count.
  const auto unlikeness = [&](const Link* link) {
    return job.hosts == 1 ? 0 : std::abs(std::log2(1.0 * link->ranks / link->hosts * job.hosts / job.ranks));
  };
  const double least = unlikeness(std::ranges::min(measurements, {}, unlikeness));
  std::erase_if(measurements, [&](const Link* link) { return unlikeness(link) > least + 0.25; });
  const auto key = [](const Link* link) { return std::pair(link->hosts, link->ranks); };
  std::ranges::sort(measurements, {}, key);
  const auto above = std::ranges::lower_bound(measurements, std::pair(job.hosts, job.ranks), {}, key);
  const auto estimate = [&] {
    if (above == measurements.end()) return extrapolate(*measurements.back(), job);
    if (above == measurements.begin() || key(*above) == std::pair(job.hosts, job.ranks))
      return extrapolate(**above, job);
    return interpolate(**std::prev(above), **above, job);
  }();
  if (outlook == Outlook::likely) return estimate.likely;
  return outlook == Outlook::best ? estimate.best : estimate.worst;
}

}  // namespace gradsync::detail
