// The report: one HTML page that needs no other file.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/tuning/cluster.hpp"

namespace gradsync::cli {

/// All its text is plain, and is escaped when the page is made.
struct Page {
  std::string title;
  /// Says what the timeline is of, and whether it was measured.
  std::string caption;
  Plan plan;
  std::vector<RankTimeline> ranks;
  std::vector<std::string> advice;
};

/// The scaling curve is the cluster's.
std::string render(const Page& page, const Trace& trace, const Cluster& cluster);

/// A page whose timeline is predicted too.
std::string predicted_page(std::string title, const Trace& trace, const Cluster& cluster, const Forecast& shown,
                           std::vector<std::string> advice);

}  // namespace gradsync::cli
