// Kinds of option, on top of CLI11.
#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "tools/cli/job_options.hpp"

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

/// A number of bytes, which may end in K, M or G for powers of 1024.
inline CLI::Option* add_size(CLI::App& app, const std::string& flag, std::size_t& target, const std::string& help) {
  const auto parse = [flag, &target](const std::string& text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    const std::string unit = CLI::detail::to_lower(end);
    const std::size_t power = unit.empty() ? 0 : std::string_view("kmg").find(unit[0]) + 1;
    const bool known =
        unit.empty() || (power > 0 && (unit.size() == 1 || unit.substr(1) == "b" || unit.substr(1) == "ib"));
    value = std::ldexp(value, 10 * static_cast<int>(power));
    if (error != std::errc() || !known || !(value >= 1 && value <= 0x1p40)) {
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

inline void add_ranks(CLI::App& app, JobOptions& options) {
  add_number(app, "--ranks", 1, 256, "Start N local ranks, when not under a launcher [2]",
             [&](int value) { options.ranks = value; });
  add_choice(app, "--backend", options.backend, std::array{"auto", "mpi", "nccl"},
             "auto takes NCCL if every rank has a GPU, else MPI [auto]");
}

/// What every command with ranks ends in.
inline void add_timeout_and_json(CLI::App& app, JobOptions& options) {
  add_number(app, "--timeout", 1e-3, 1e7, "Give up on a wait after this long [60]", [&](double value) {
    options.timeout = std::chrono::milliseconds(std::llround(value * 1e3));
  })->type_name("SECONDS");
  app.add_flag("--json", options.json, "Print one JSON object instead of the table");
  app.footer("Exit status: 0 all right, 1 a wrong result or a failure while running, 2 bad usage or input.");
}

}  // namespace gradsync::cli
