#pragma once

#include <CLI/CLI.hpp>

#include "tools/cli/import/import.hpp"
#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

void add_import(CLI::App& app, ImportOptions& options);
/// `inspect`, `tune` and `predict`.
void add_planning(CLI::App& app, PlanningOptions& options);

}  // namespace gradsync::cli
