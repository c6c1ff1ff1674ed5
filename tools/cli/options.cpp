#include "tools/cli/options.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "tools/cli/status.hpp"

namespace gradsync::cli {
namespace {

/// An option whose value is one of `names`, which are in the order of the enumeration.
template <class Enum, class Name, std::size_t Size>
void add_choice(CLI::App& app, const std::string& flag, Enum& target, const std::array<Name, Size>& names,
                const std::string& help) {
  const std::string choices = fmt::format("{}", fmt::join(names, "|"));
  const auto set = [=, &target](const std::string& value) {
    const auto* found = std::ranges::find(names, value);
    if (found == names.end()) throw CLI::ValidationError(flag, fmt::format("{:?} is not one of {}", value, choices));
    target = static_cast<Enum>(found - names.begin());
  };
  app.add_option_function<std::string>(flag, set, help)->type_name(choices);
}

/// An option whose value is a decimal number. CLI11's own would read 010 as eight, and let NaN into any range.
template <class Number, class Set>
CLI::Option* add_number(CLI::App& app, const std::string& flag, Number least, Number most, const std::string& help,
                        Set set) {
  constexpr bool kWhole = std::is_integral_v<Number>;
  const auto parse = [=](const std::string& text) {
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
      throw CLI::ValidationError(
          flag, fmt::format("{:?} is not a {}number from {} to {}", text, kWhole ? "whole " : "", least, most));
    }
    set(value);
  };
  return app.add_option_function<std::string>(flag, parse, help)->type_name(kWhole ? "N" : "X");
}

void add_replay(CLI::App& app, ReplayOptions& options) {
  CLI::App& replay =
      *app.add_subcommand("replay", "Play a gradient trace through the Reducer, and check every element");
  replay.add_option("TRACE", options.traces, "A trace, or the files of one recording; gzipped or not")
      ->required()
      ->type_name("");
  add_number(replay, "--ranks", 1, 256, "Start N local ranks, when not under a launcher [2]",
             [&](int value) { options.ranks = value; });
  add_choice(replay, "--backend", options.backend, std::array{"auto", "mpi", "nccl"},
             "auto takes NCCL if every rank has a GPU, else MPI [auto]");
  add_choice(replay, "--storage", options.storage,
             std::array{name_of(Storage::views), name_of(Storage::inplace), name_of(Storage::staged)},
             "Who holds the gradients [views]");
  add_choice(replay, "--compute", options.compute, std::array{"sleep", "spin", "none"},
             "How the time between gradients passes [sleep]");
  add_number(replay, "--time-scale", 0.0, 1e4, "Multiply the trace's times by X [1]",
             [&](double value) { options.time_scale = value; });
  auto* steps = add_number(replay, "--steps", std::size_t{1}, std::size_t{100'000'000},
                           "Time N synchronised steps, cycling through the trace [play it once]",
                           [&](std::size_t value) { options.steps = value; });
  add_number(replay, "--warmup", std::size_t{0}, std::size_t{100'000'000}, "Untimed steps before those [2]",
             [&](std::size_t value) { options.warmup = value; })
      ->needs(steps);
  add_number(replay, "--bucket-mb", 1e-9, 1e9, "Close a bucket at X MiB; it caps the first bucket's 1 MiB too [25]",
             [&](double value) { options.bucket_bytes = static_cast<std::size_t>(std::ceil(value * (1 << 20))); });
  replay.add_flag("--deterministic", options.deterministic, "Sum in rank order on every backend");
  add_number(replay, "--timeout", 1e-3, 1e7, "Give up on a wait after this long [60]", [&](double value) {
    options.timeout = std::chrono::milliseconds(std::llround(value * 1e3));
  })->type_name("SECONDS");
  replay.add_option("--dump", options.dump, "Write each result to DIR/step-S.rank-R.safetensors")->type_name("DIR");
  replay
      .add_option("--flight-records", options.flight_records,
                  "Write each rank's last operations to DIR, at the end or on failure")
      ->type_name("DIR");
  replay.add_flag("--json", options.json, "Print one JSON object instead of the table");
  replay.footer("Exit status: 0 all right, 1 a wrong result or a failure while running, 2 bad usage or input.");
}

std::string version() {
  return fmt::format("gradsync {} (MPI: {}, CUDA: {}, NCCL: {})", GRADSYNC_VERSION, GRADSYNC_HAS_MPI ? "yes" : "no",
                     GRADSYNC_HAS_CUDA ? "yes" : "no", GRADSYNC_HAS_NCCL ? "yes" : "no");
}

}  // namespace

std::variant<ReplayOptions, int> parse_arguments(int argc, char** argv) {
  ReplayOptions options;
  CLI::App app("Averages gradients across ranks while backward is still running.", "gradsync");
  app.get_formatter()->column_width(34);
  app.set_version_flag("--version", version());
  add_replay(app, options);
  CLI::App& replay = *app.get_subcommand("replay");
  replay.set_version_flag("--version", version());
  try {
    app.parse(argc, argv);
    if (!replay.parsed()) throw CLI::RequiredError("A command, such as `replay`,");
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw BadInput(fmt::format("{}\nTry `gradsync {}--help`.", error.what(), replay.parsed() ? "replay " : ""));
  }
  return options;
}

}  // namespace gradsync::cli
