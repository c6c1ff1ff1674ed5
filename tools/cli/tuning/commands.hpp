#pragma once

#include <gradsync/trace.hpp>

#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

void run_inspect(const PlanningOptions& options, const Trace& trace);
void run_tune(const PlanningOptions& options, const Trace& trace);
void run_predict(const PlanningOptions& options, const Trace& trace);

}  // namespace gradsync::cli
