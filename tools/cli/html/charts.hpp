// Charts as plain SVG, styled by the page. They use no script, so the page can forbid scripts altogether.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/tuning/cluster.hpp"

namespace gradsync::cli {

inline constexpr std::size_t kMaxChartedRanks = 64;

/// Draws each rank's backward pass, exposed time and buckets on one time axis.
std::string timeline_chart(const std::vector<RankTimeline>& ranks, const Plan& plan,
                           const std::vector<Parameter>& parameters);
/// Draws scaling efficiency against world size. `forecasts` must be sorted by world size.
std::string scaling_chart(const std::vector<Forecast>& forecasts);

}  // namespace gradsync::cli
