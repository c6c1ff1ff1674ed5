#include "tools/cli/html/page.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "tools/cli/html/charts.hpp"
#include "tools/cli/html/escape.hpp"
#include "tools/cli/tuning/figures.hpp"

namespace gradsync::cli {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --paper: #fff; --ink: #1c2430; --faint: #5b6675; --grid: #e2e6eb;
  --backward: #c5cdd8; --bucket: #1f6fc4; --odd: #62a3e6; --exposed: #cf3b1e }
@media (prefers-color-scheme: dark) { :root { --paper: #14181e; --ink: #e4e8ee; --faint: #9aa5b4; --grid: #2a313b;
  --backward: #4a5565; --exposed: #ff7a5c } }
body { max-width: 1000px; margin: 24px auto; padding: 0 16px; background: var(--paper); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px } h2 { margin: 22px 0 4px; font-size: 17px }
p { margin: 2px 0 8px; color: var(--faint) } ul { margin: 4px 0; padding-left: 20px } li { margin: 3px 0 }
figure { margin: 0; overflow-x: auto } svg { display: block; width: 100%; min-width: 720px }
text { font-size: 12px; fill: var(--faint) } .middle { text-anchor: middle } .end { text-anchor: end }
.alarm { fill: var(--exposed) } .grid { stroke: var(--grid) } .ready { stroke: var(--ink); pointer-events: none }
.backward { fill: var(--backward); background: var(--backward) } .exposed { fill: var(--exposed); background: var(--exposed) }
.bucket { fill: var(--bucket); background: var(--bucket) } .odd { fill: var(--odd) } rect:hover { stroke: var(--ink) }
polyline { fill: none; stroke: var(--bucket); stroke-width: 2 } circle { fill: var(--bucket) }
.estimated { fill: var(--paper); stroke: var(--bucket); stroke-width: 2 } .band { fill: var(--odd); opacity: .3 }
i { display: inline-block; width: 12px; height: 12px; margin: 0 5px -1px 16px } i.ready { width: 1px; background: var(--ink) }
summary { cursor: pointer } details ul { font: 13px monospace }
</style>
)";

std::string bucket_list(const Plan& plan, const std::vector<Parameter>& parameters) {
  std::string list;
  for (std::size_t index = 0; index < plan.buckets.size(); ++index) {
    std::string items;
    std::size_t size_bytes = 0;
    for (const ParameterId id : plan.buckets[index].parameters) {
      const Parameter& parameter = parameters[id];
      items += fmt::format("<li><bdi>{}</bdi> {} [{}]</li>", escaped(parameter.name), name_of(parameter.dtype),
                           fmt::join(parameter.shape, ", "));
      size_bytes += gradient_bytes(parameter);
    }
    list += fmt::format("<details><summary>Bucket {}: {} in {}</summary><ul>{}</ul></details>\n", index,
                        format_bytes(static_cast<double>(size_bytes)),
                        counted(plan.buckets[index].parameters.size(), "gradient"), items);
  }
  return list;
}

}  // namespace

std::string render(const Page& page, const Trace& trace, const Cluster& cluster) {
  std::string advice;
  for (const std::string& line : page.advice) advice += "<li>" + escaped(line) + "</li>";
  const std::vector<int> rank_counts = doubling_ranks();
  const std::vector<Forecast> forecasts = cluster.forecasts(rank_counts);
  const std::string next_measurement = Cluster::next_measurement(forecasts);
  return fmt::format(
      R"({head}<title>{title} · gradsync</title></head><body>
<h1>{title}</h1><p>{parameters}, {size} of gradients, in {buckets}</p>
<h2>Where the time goes</h2><p>{caption}{cut} Point at a bucket for its parameters.</p>
<figure id="timeline">{timeline}</figure>
<p><i class="backward"></i>backward<i class="ready"></i>a bucket is full<i class="bucket"></i>a bucket is reduced<i class="exposed"></i>exposed: backward is over, and the rank waits</p>
<h2>Scaling efficiency</h2><p>A prediction, from the trace's times and these allreduce costs: {basis}.{band}</p>
<figure id="scaling">{scaling}</figure>
<h2>Advice</h2><ul id="advice">{advice}</ul>
<h2>Buckets</h2>
{list}</body></html>
)",
      fmt::arg("head", kHead), fmt::arg("title", escaped(page.title)),
      fmt::arg("parameters", counted(trace.parameters.size(), "parameter")),
      fmt::arg("size", format_bytes(static_cast<double>(gradient_bytes(trace.parameters)))),
      fmt::arg("buckets", counted(page.plan.buckets.size(), "bucket")), fmt::arg("caption", escaped(page.caption)),
      fmt::arg("cut", page.ranks.size() > kMaxChartedRanks
                          ? fmt::format(" The first {} ranks are shown.", kMaxChartedRanks)
                          : ""),
      fmt::arg("timeline", timeline_chart(page.ranks, page.plan, trace.parameters)),
      fmt::arg("basis", escaped(cluster.basis(rank_counts))),
      fmt::arg("band", next_measurement.empty() ? ""
                                                : " The band is the range at sizes that have not been measured. " +
                                                      escaped(next_measurement)),
      fmt::arg("scaling", scaling_chart(forecasts)),
      fmt::arg("advice", advice.empty() ? "<li>Nothing here needs changing.</li>" : advice),
      fmt::arg("list", bucket_list(page.plan, trace.parameters)));
}

std::string predicted_page(std::string title, const Trace& trace, const Cluster& cluster, const Forecast& shown,
                           std::vector<std::string> advice) {
  const Prediction& prediction = shown.prediction;
  const ReducerOptions options = cluster.scenario(shown.ranks).options;
  const std::string caption = fmt::format(
      "Predicted for {} ranks on {}: a step takes {} ms, of which {} ms are exposed.{}{}{}", shown.ranks,
      counted(static_cast<std::uint64_t>(shown.hosts), "host"), kStepMs.with_range(shown), kExposedMs.likely(shown),
      options.wire_dtype ? fmt::format(" The wire type is {}.", name_of(*options.wire_dtype)) : "",
      options.sharded ? fmt::format(" It is sharded, so an allgather of {} ms follows.", kGatherMs.likely(shown)) : "",
      std::cmp_less(prediction.ranks.size(), shown.ranks) ? " The other ranks repeat what is shown." : "");
  return render({std::move(title), caption, prediction.plan, prediction.ranks, std::move(advice)}, trace, cluster);
}

}  // namespace gradsync::cli
