// Charts as plain SVG, styled by the page. With no script, nothing in a name can run.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/tuning/cluster.hpp"

namespace gradsync::cli {

inline constexpr std::size_t kMostChartedRanks = 64;

/// Backward, the exposed time and the buckets of each rank, on one axis.
std::string timeline_chart(const std::vector<RankTimeline>& ranks, const Plan& plan,
                           const std::vector<Parameter>& parameters);
/// Efficiency by ranks, which ascend.
std::string scaling_chart(const std::vector<Forecast>& forecasts);

}  // namespace gradsync::cli
