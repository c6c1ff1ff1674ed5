// The command line of `gradsync tune`.
#pragma once

#include "tools/cli/tuning/flags.hpp"

namespace gradsync::cli {

inline void add_tune(CLI::App& app, TuningOptions& options) {
  CLI::App& tune = add_tuning_command(app, TuningCommand::tune, options, "tune",
                                      "Find the fastest buckets, measuring this machine if no model is given");
  add_file(tune, "-o,--output", options.output, "The plan to write")->required();
  add_one_rank_count(tune, options, "How many ranks to plan for [as in the model or the trace, or 2]");
  add_cluster(tune, options);
  add_save_model(tune, options);
  add_json(tune, options.json);
}

}  // namespace gradsync::cli
