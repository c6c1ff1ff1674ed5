#pragma once

#include <string>
#include <vector>

#include "tools/cli/tuning/findings.hpp"

namespace gradsync::cli {

/// In plain words, for the plan of `timeline`.
std::vector<std::string> advise(const Trace& trace, const Findings& findings, const Plan& plan,
                                const RankTimeline& timeline);

}  // namespace gradsync::cli
