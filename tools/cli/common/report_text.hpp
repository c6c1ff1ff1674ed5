// Small calculations and text formatting for the commands' reports.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// `values` must not be empty.
double median(std::vector<double> values);

/// Returns how many elements a row of a sparse parameter has.
std::size_t row_width(const Parameter& sparse);
/// A sparse gradient counts with the most rows that it can have.
std::size_t gradient_bytes(const Parameter& parameter);
std::size_t gradient_bytes(const std::vector<Parameter>& parameters);

std::string format_bytes(double size_bytes);
/// A number with its noun, such as "1 step" or "25,557,032 elements".
std::string counted(std::uint64_t number, std::string_view noun);

/// Replaces control characters with `?`, so that text from a file cannot send escape sequences to a terminal.
std::string printable(std::string_view text);
/// The trace's name, or the path of its first file if it has none.
std::string title_of(const Trace& trace, const std::vector<std::string>& paths);
void print_title(const Trace& trace, const std::vector<std::string>& paths);

/// Throws if standard output could not be written.
void flush_report();

}  // namespace gradsync::cli
