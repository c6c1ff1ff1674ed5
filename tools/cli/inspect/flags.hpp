// The command line of `gradsync inspect`.
#pragma once

#include "tools/cli/tuning/flags.hpp"

namespace gradsync::cli {

inline void add_inspect(CLI::App& app, TuningOptions& options) {
  CLI::App& inspect = add_tuning_command(app, TuningCommand::inspect, options, "inspect",
                                         "Say what a trace holds, and what slows it down");
  add_buckets(inspect, options.buckets);
  add_report(inspect, options.report);
  add_one_rank_count(inspect, options, "How many ranks the report shows a step of [as recorded, or 2]");
  add_cluster(inspect, options);
  add_json(inspect, options.json);
}

}  // namespace gradsync::cli
