#pragma once

#include <string>
#include <vector>

#include "tools/cli/tuning/findings.hpp"

namespace gradsync::cli {

/// Returns sentences that suggest how to speed up the traced run. `timeline` is one rank's step under `plan`.
std::vector<std::string> advise(const Trace& trace, const Findings& findings, const Plan& plan,
                                const RankTimeline& timeline);

}  // namespace gradsync::cli
