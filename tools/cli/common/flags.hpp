// Helpers on top of CLI11, and the flags that several commands share. Each command's own flags.hpp builds on these.
// They are all headers that only dispatch.cpp includes, because CLI11 is slow to compile.
#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "tools/cli/common/job_options.hpp"

#include "tools/cli/common/bucket_options.hpp"

namespace gradsync::cli {

template <class Name, std::size_t Size>
std::size_t position_of(const std::string& value, const std::array<Name, Size>& names, const std::string& flag) {
  const auto* found = std::ranges::find(names, value);
  if (found == names.end()) {
    throw CLI::ValidationError(flag, fmt::format("{:?} is not one of {}", value, fmt::join(names, "|")));
  }
  return static_cast<std::size_t>(found - names.begin());
}

/// An option whose value is one of `names`, which are in the order of the enumeration.
template <class Enum, class Name, std::size_t Size>
CLI::Option* add_choice(CLI::App& app, const std::string& flag, Enum& target, const std::array<Name, Size>& names,
                        const std::string& help) {
  const auto set = [=, &target](const std::string& value) {
    target = static_cast<Enum>(position_of(value, names, flag));
  };
  return app.add_option_function<std::string>(flag, set, help)->type_name(fmt::format("{}", fmt::join(names, "|")));
}

/// Parses a decimal number in [min, max]. CLI11's own parser would read 010 as octal, and accept NaN in any range.
template <class Number>
Number parse_number(const std::string& text, Number min, Number max, const std::string& flag) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size() && value >= min && value <= max) return value;
  throw CLI::ValidationError(flag, fmt::format("{:?} is not a {}number from {} to {}", text,
                                               std::is_integral_v<Number> ? "whole " : "", min, max));
}

template <class Number, class Set>
CLI::Option* add_number(CLI::App& app, const std::string& flag, Number min, Number max, const std::string& help,
                        Set set) {
  const auto parse = [=](const std::string& text) { set(parse_number(text, min, max, flag)); };
  return app.add_option_function<std::string>(flag, parse, help)->type_name(std::is_integral_v<Number> ? "N" : "X");
}

inline CLI::Option* add_file(CLI::App& app, const std::string& flag, std::string& path, const std::string& help) {
  const auto set = [flag, &path](const std::string& text) {
    if (text.empty()) throw CLI::ValidationError(flag, "the file's name is empty");
    path = text;
  };
  return app.add_option_function<std::string>(flag, set, help)->type_name("FILE");
}

/// An option whose value is a number of bytes, with an optional suffix K, M or G for powers of 1024.
inline CLI::Option* add_size(CLI::App& app, const std::string& flag, std::size_t& target, const std::string& help) {
  const auto parse = [flag, &target](const std::string& text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const std::string unit = CLI::detail::to_lower(end);
    const std::size_t power = unit.empty() ? 0 : std::string_view("kmg").find(unit[0]) + 1;
    const bool known =
        unit.empty() || (power > 0 && (unit.size() == 1 || unit.substr(1) == "b" || unit.substr(1) == "ib"));
    value = std::ldexp(value, 10 * static_cast<int>(power));
    if (error != std::errc() || !known || std::isnan(value) || value < 1 || value > 0x1p40) {
      throw CLI::ValidationError(flag, fmt::format("{:?} is not a size from 1 to 1024G, such as 8, 64K or 1G", text));
    }
    target = static_cast<std::size_t>(value);
  };
  return app.add_option_function<std::string>(flag, parse, help)->type_name("SIZE");
}

inline void add_trace(CLI::App& app, std::vector<std::string>& paths) {
  app.add_option("TRACE", paths, "A trace, or the files of one recording; gzipped or not")->required()->type_name("");
}

inline void add_storage(CLI::App& app, Storage& storage) {
  add_choice(app, "--storage", storage,
             std::array{name_of(Storage::views), name_of(Storage::inplace), name_of(Storage::staged)},
             "Who holds the gradients [views]");
}

inline void add_time_scale(CLI::App& app, double& time_scale) {
  add_number(app, "--time-scale", 0.0, 1e4, "Multiply the trace's times by X [1]",
             [&](double value) { time_scale = value; });
}

inline void add_buckets(CLI::App& app, BucketOptions& buckets) {
  auto* limit =
      add_number(app, "--bucket-mb", 1e-9, 1e9, "Close a bucket at X MiB; it caps the first bucket's 1 MiB too [25]",
                 [&](double value) { buckets.limit_bytes = static_cast<std::size_t>(std::ceil(value * (1 << 20))); });
  auto* as_ddp = app.add_flag("--ddp-buckets", buckets.as_ddp, "Do not make the last bucket small, as DDP does not");
  add_file(app, "--plan", buckets.plan, "Use the buckets of a plan from `gradsync tune`")->excludes(limit, as_ddp);
}

inline void add_wire_dtype(CLI::App& app, std::optional<DType>& wire_dtype) {
  const auto set = [&](const std::string& name) {
    // The library's own name for the 8-bit type is accepted too.
    const std::size_t position =
        position_of(name == "i8" ? "int8" : name, std::array{"f32", "f16", "bf16", "int8"}, "--wire-dtype");
    wire_dtype = std::array{DType::f32, DType::f16, DType::bf16, DType::i8}.at(position);
  };
  app.add_option_function<std::string>("--wire-dtype", set, "What the gradients travel as [their own type]")
      ->type_name("f32|f16|bf16|int8");
}

inline void add_report(CLI::App& app, std::string& path) {
  add_file(app, "--report", path, "Write an HTML page with a timeline, the scaling and advice");
}

/// Adds `--json` and the help text's footer, which every command has.
inline void add_json(CLI::App& app, bool& json) {
  app.add_flag("--json", json, "Print one JSON object instead of the table");
  app.footer("Exit status: 0 all right, 1 a wrong result or a failure while running, 2 bad usage or input.");
}

inline void add_ranks(CLI::App& app, JobOptions& options) {
  add_number(app, "--ranks", 1, 256, "Start N local ranks, when not under a launcher [2]",
             [&](int value) { options.ranks = value; });
  add_choice(app, "--backend", options.backend, std::array{"auto", "mpi", "nccl", "ucx"},
             "auto takes NCCL if every rank has a GPU, else MPI or UCX [auto]");
}

inline void add_timeout_and_json(CLI::App& app, JobOptions& options) {
  add_number(app, "--timeout", 1e-3, 1e7, "Give up on a wait after this long [60]", [&](double value) {
    options.timeout = std::chrono::milliseconds(std::llround(value * 1e3));
  })->type_name("SECONDS");
  add_json(app, options.json);
}

}  // namespace gradsync::cli
