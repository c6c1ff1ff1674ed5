#pragma once

#include <gradsync/trace.hpp>

#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

/// `gradsync tune`: writes the fastest bucket plan, or the default one if the gain is within the noise.
void run_tune(const TuningOptions& options, const Trace& trace);

}  // namespace gradsync::cli
