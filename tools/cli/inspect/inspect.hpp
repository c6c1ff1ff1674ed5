#pragma once

#include <gradsync/trace.hpp>

#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

/// `gradsync inspect`: prints the trace's sizes, buckets, hook order, unused parameters and straggler, with advice.
void run_inspect(const TuningOptions& options, const Trace& trace);

}  // namespace gradsync::cli
