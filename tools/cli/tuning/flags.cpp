#include "tools/cli/tuning/flags.hpp"

#include "tools/cli/common/flags.hpp"

namespace gradsync::cli {
namespace {

void add_link(CLI::App& app, const std::string& prefix, LinkOptions& link, const std::string& where) {
  auto* bandwidth = add_number(app, prefix + "bandwidth", 1e-6, 1e9, "The bus bandwidth " + where + ", in GB/s",
                               [&](double value) { link.gigabytes_per_second = value; });
  add_number(app, prefix + "latency", 0.0, 1e9, "A tiny allreduce of 2 ranks " + where + ", in us [0]",
             [&](double value) { link.latency_us = value; })
      ->needs(bandwidth);
}

/// Each `--model-...` flag belongs to the `--model` before it, or to the first one if there is none before it.
void add_models(CLI::App& command, std::vector<ModelFile>& models) {
  const auto add_path = [&](const std::string& path) {
    if (path.empty()) throw CLI::ValidationError("--model", "the file's name is empty");
    if (models.empty() || !models.back().path.empty()) models.emplace_back();
    models.back().path = path;
  };
  auto* model = command.add_option_function<std::string>(
      "--model", add_path, "A cost model, `bench --json` output or an nccl-tests log; one for each link");
  model->type_name("FILE")->trigger_on_parse();
  const auto add_setting = [&](const char* flag, std::optional<int> BenchmarkOptions::* setting, const char* help) {
    const auto set = [&models, setting](int value) {
      if (models.empty()) models.emplace_back();
      models.back().options.*setting = value;
    };
    add_number(command, flag, 1, 1 << 20, help, set)->trigger_on_parse()->needs(model);
  };
  add_setting("--model-ranks", &BenchmarkOptions::ranks, "How many ranks the preceding log ran on [as it shows]");
  add_setting("--model-hosts", &BenchmarkOptions::hosts, "How many hosts the preceding log ran on [as it shows]");
  add_setting("--model-run", &BenchmarkOptions::run, "Which of the preceding log's runs to take, if they differ");
}

CLI::App& add_question(CLI::App& app, Question question, PlanningOptions& options, const char* name, const char* help) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.callback([question, &options] {
    options.question = question;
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

void add_cluster(CLI::App& command, PlanningOptions& options) {
  add_number(command, "--hosts", 1, kMostPredictedRanks, "How many hosts there are",
             [&](int value) { options.hosts = value; });
  add_number(command, "--ranks-per-host", 1, kMostPredictedRanks, "How many ranks a host has [8, or as measured]",
             [&](int value) { options.ranks_per_host = value; });
  add_models(command, options.models);
  add_link(command, "--", options.within_host, "within a host");
  add_link(command, "--net-", options.between_hosts, "between hosts");
  add_time_scale(command, options.time_scale);
  add_wire_dtype(command, options.wire_dtype);
  command.add_flag("--sharded", options.sharded, "Reduce-scatter the gradients, and allgather the parameters");
}

void add_one_rank_count(CLI::App& command, PlanningOptions& options, const char* help) {
  add_number(command, "--ranks", 2, kMostPredictedRanks, help, [&](int value) { options.ranks = {value}; });
}

void add_saved_model(CLI::App& command, PlanningOptions& options) {
  add_file(command, "--save-model", options.saved_model, "Write the cost model to FILE");
}

}  // namespace

void add_import(CLI::App& app, ImportOptions& options) {
  CLI::App& command = *app.add_subcommand("import", "Turn PyTorch profiles into a gradient trace");
  command
      .add_option("PROFILE", options.profiles,
                  "Kineto profiles or execution traces, gzipped or not, or a folder of them")
      ->required()
      ->type_name("");
  add_file(command, "-o,--output", options.output, "The trace to write")->required();
  add_json(command, options.json);
}

void add_planning(CLI::App& app, PlanningOptions& options) {
  CLI::App& inspect =
      add_question(app, Question::inspect, options, "inspect", "Say what a trace holds, and what slows it down");
  add_buckets(inspect, options.bucket_bytes, options.plan);
  add_report(inspect, options.report);
  add_one_rank_count(inspect, options, "How many ranks the report shows a step of [as recorded, or 2]");
  add_cluster(inspect, options);
  add_json(inspect, options.json);

  CLI::App& tune = add_question(app, Question::tune, options, "tune",
                                "Find the fastest buckets, measuring this machine if no model is given");
  add_file(tune, "-o,--output", options.output, "The plan to write")->required();
  add_one_rank_count(tune, options, "How many ranks to plan for [as in the model or the trace, or 2]");
  add_cluster(tune, options);
  add_saved_model(tune, options);
  add_json(tune, options.json);

  CLI::App& predict =
      add_question(app, Question::predict, options, "predict", "Predict the step and the scaling on many ranks");
  const auto set_ranks = [&](const std::vector<std::string>& counts) {
    for (const std::string& count : counts)
      options.ranks.push_back(parse_number(count, 2, kMostPredictedRanks, "--ranks"));
  };
  predict.add_option_function<std::vector<std::string>>("--ranks", set_ranks, "The numbers of ranks [2,4,...,16384]")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("N,N");
  add_cluster(predict, options);
  add_buckets(predict, options.bucket_bytes, options.plan);
  add_report(predict, options.report);
  add_saved_model(predict, options);
  add_json(predict, options.json);
}

}  // namespace gradsync::cli
