// The command line of `gradsync predict`.
#pragma once

#include "tools/cli/tuning/flags.hpp"

namespace gradsync::cli {

inline void add_predict(CLI::App& app, TuningOptions& options) {
  CLI::App& predict = add_tuning_command(app, TuningCommand::predict, options, "predict",
                                         "Predict the step and the scaling on many ranks");
  const auto set_ranks = [&](const std::vector<std::string>& counts) {
    for (const std::string& count : counts)
      options.ranks.push_back(parse_number(count, 2, kMaxPredictedRanks, "--ranks"));
  };
  predict.add_option_function<std::vector<std::string>>("--ranks", set_ranks, "The numbers of ranks [2,4,...,16384]")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("N,N");
  add_cluster(predict, options);
  add_buckets(predict, options.buckets);
  add_report(predict, options.report);
  add_save_model(predict, options);
  add_json(predict, options.json);
}

}  // namespace gradsync::cli
