// The flags that `inspect`, `tune` and `predict` share.
#pragma once

#include "tools/cli/common/flags.hpp"
#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

inline void add_link(CLI::App& app, const std::string& prefix, LinkOptions& link, const std::string& where) {
  auto* bandwidth = add_number(app, prefix + "bandwidth", 1e-6, 1e9, "The bus bandwidth " + where + ", in GB/s",
                               [&](double value) { link.gigabytes_per_second = value; });
  add_number(app, prefix + "latency", 0.0, 1e9, "A tiny allreduce of 2 ranks " + where + ", in us [0]",
             [&](double value) { link.latency_us = value; })
      ->needs(bandwidth);
}

/// Each `--model-...` flag belongs to the `--model` before it, or to the first one if there is none before it.
inline void add_cost_files(CLI::App& command, std::vector<CostModelFile>& cost_files) {
  const auto add_path = [&](const std::string& path) {
    if (path.empty()) throw CLI::ValidationError("--model", "the file's name is empty");
    if (cost_files.empty() || !cost_files.back().path.empty()) cost_files.emplace_back();
    cost_files.back().path = path;
  };
  auto* model = command.add_option_function<std::string>(
      "--model", add_path, "A cost model, `bench --json` output or an nccl-tests log; any number of them");
  model->type_name("FILE")->trigger_on_parse();
  const auto add_setting = [&](const char* flag, std::optional<int> BenchmarkOptions::* setting, const char* help) {
    const auto set = [&cost_files, setting](int value) {
      if (cost_files.empty()) cost_files.emplace_back();
      cost_files.back().options.*setting = value;
    };
    add_number(command, flag, 1, 1 << 20, help, set)->trigger_on_parse()->needs(model);
  };
  add_setting("--model-ranks", &BenchmarkOptions::ranks, "How many ranks the preceding log ran on [as it shows]");
  add_setting("--model-hosts", &BenchmarkOptions::hosts, "How many hosts the preceding log ran on [as it shows]");
  add_setting("--model-run", &BenchmarkOptions::run, "Which of the preceding log's runs to take, if they differ");
}

inline CLI::App& add_tuning_command(CLI::App& app, TuningCommand which, TuningOptions& options, const char* name,
                                    const char* help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.callback([which, &options] {
    options.command = which;
    if (options.hosts && options.ranks_per_host && !options.ranks.empty()) {
      throw CLI::ValidationError("--hosts", "give only two of --ranks, --hosts and --ranks-per-host");
    }
    const int hosts = options.hosts.value_or(1);
    for (const int ranks : options.ranks) {
      if (ranks % hosts != 0)
        throw CLI::ValidationError("--hosts", fmt::format("{} ranks do not divide among {} hosts", ranks, hosts));
    }
  });
  add_trace(command, options.traces);
  return command;
}

inline void add_cluster(CLI::App& command, TuningOptions& options) {
  add_number(command, "--hosts", 1, kMaxPredictedRanks, "How many hosts there are",
             [&](int value) { options.hosts = value; });
  add_number(command, "--ranks-per-host", 1, kMaxPredictedRanks, "How many ranks a host has [8, or as measured]",
             [&](int value) { options.ranks_per_host = value; });
  add_cost_files(command, options.cost_files);
  add_link(command, "--", options.within_host, "within a host");
  add_link(command, "--net-", options.between_hosts, "between hosts");
  add_time_scale(command, options.time_scale);
  add_wire_dtype(command, options.wire_dtype);
  command.add_flag("--sharded", options.sharded, "Reduce-scatter the gradients, and allgather the parameters");
}

inline void add_one_rank_count(CLI::App& command, TuningOptions& options, const char* help) {
  add_number(command, "--ranks", 2, kMaxPredictedRanks, help, [&](int value) { options.ranks = {value}; });
}

inline void add_save_model(CLI::App& command, TuningOptions& options) {
  add_file(command, "--save-model", options.saved_costs, "Write the cost model to FILE");
}

}  // namespace gradsync::cli
