// The command line of `gradsync replay`.
#pragma once

#include "tools/cli/common/flags.hpp"
#include "tools/cli/replay/options.hpp"

namespace gradsync::cli {

inline void add_replay(CLI::App& app, ReplayOptions& options) {
  CLI::App& replay =
      *app.add_subcommand("replay", "Play a gradient trace through the Reducer, and check every element");
  add_trace(replay, options.traces);
  add_ranks(replay, options);
  add_storage(replay, options.storage);
  add_choice(replay, "--compute", options.compute, std::array{"sleep", "spin", "none"},
             "How the time between gradients passes [sleep]");
  add_time_scale(replay, options.time_scale);
  auto* steps = add_number(replay, "--steps", std::size_t{1}, std::size_t{100'000'000},
                           "Time N synchronised steps, cycling through the trace [play it once]",
                           [&](std::size_t value) { options.steps = value; });
  add_number(replay, "--warmup", std::size_t{0}, std::size_t{100'000'000}, "Untimed steps before those [2]",
             [&](std::size_t value) { options.warmup = value; })
      ->needs(steps);
  add_buckets(replay, options.buckets);
  replay.add_flag("--deterministic", options.deterministic, "Sum in rank order on every backend");
  add_wire_dtype(replay, options.wire_dtype);
  auto* sharded =
      replay.add_flag("--sharded", options.sharded, "Reduce-scatter the gradients, and allgather the parameters");
  add_choice(replay, "--shard-rule", options.shard_rule, std::array{"elements", "whole-parameters"},
             "What a rank owns [elements]")
      ->needs(sharded);
  replay.add_flag("--overlap-forward", options.overlap_forward, "Run that allgather during forward, and not before it")
      ->needs(sharded);
  replay.add_flag("--comm-hook", options.comm_hook, "Average in a communication hook, to show what one costs")
      ->excludes("--wire-dtype");
  replay.add_option("--dump", options.dump, "Write each result to DIR/step-S.rank-R.safetensors")
      ->type_name("DIR")
      ->excludes(sharded);
  replay
      .add_option("--flight-records", options.flight_records,
                  "Write each rank's last operations to DIR, at the end or on failure")
      ->type_name("DIR");
  add_file(replay, "--timeline", options.timeline, "Write the last 32 steps of all ranks as a trace for Perfetto");
  add_report(replay, options.report);
  add_timeout_and_json(replay, options);
}

}  // namespace gradsync::cli
