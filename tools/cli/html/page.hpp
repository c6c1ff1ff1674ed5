// The self-contained HTML page that `--report` writes.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/tuning/cluster.hpp"

namespace gradsync::cli {

/// The contents of a page. All strings are plain text, which `render` escapes.
struct Page {
  std::string title;
  /// Describes the timeline, and says whether it was measured or predicted.
  std::string caption;
  Plan plan;
  std::vector<RankTimeline> ranks;
  std::vector<std::string> advice;
};

/// Returns the HTML. The scaling chart is predicted for `cluster`.
std::string render(const Page& page, const Trace& trace, const Cluster& cluster);

/// Returns the HTML of a page whose timeline is the prediction `shown`.
std::string predicted_page(std::string title, const Trace& trace, const Cluster& cluster, const Forecast& shown,
                           std::vector<std::string> advice);

}  // namespace gradsync::cli
