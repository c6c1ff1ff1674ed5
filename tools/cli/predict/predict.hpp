#pragma once

#include <gradsync/trace.hpp>

#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

/// `gradsync predict`: prints the predicted step time and scaling efficiency for each world size.
void run_predict(const TuningOptions& options, const Trace& trace);

}  // namespace gradsync::cli
