// Figures that several commands work out and print.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// Of at least one value.
double median(std::vector<double> values);

std::size_t gradient_bytes(const Parameter& parameter);
std::size_t gradient_bytes(const std::vector<Parameter>& parameters);

std::string format_bytes(double size_bytes);
/// "1 step", "25,557,032 elements".
std::string counted(std::uint64_t number, std::string_view noun);

/// With `?` for each control character, so that it cannot steer a terminal.
std::string printable(std::string_view text);
/// The trace's name, or else its first file's.
std::string title_of(const Trace& trace, const std::vector<std::string>& paths);
void print_title(const Trace& trace, const std::vector<std::string>& paths);

/// Throws if standard output could not be written.
void flush_report();

}  // namespace gradsync::cli
