#include "tools/cli/common/report_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <system_error>

namespace gradsync::cli {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::size_t row_width(const Parameter& sparse) {
  return element_count(sparse) / static_cast<std::size_t>(sparse.shape[0]);
}

std::size_t gradient_bytes(const Parameter& parameter) {
  const bool sparse = parameter.sparse_rows > 0;
  return (sparse ? parameter.sparse_rows * row_width(parameter) : element_count(parameter)) * size_of(parameter.dtype);
}

std::size_t gradient_bytes(const std::vector<Parameter>& parameters) {
  std::size_t size_bytes = 0;
  for (const Parameter& parameter : parameters) size_bytes += gradient_bytes(parameter);
  return size_bytes;
}

std::string format_bytes(double size_bytes) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (; size_bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) size_bytes /= 1024;
  return fmt::format("{:.{}f} {}", size_bytes, unit == 0 ? 0 : 1, kUnits.at(unit));
}

std::string counted(std::uint64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", fmt::group_digits(number), noun, number == 1 ? "" : "s");
}

std::string printable(std::string_view text) {
  std::string shown(text);
  std::ranges::replace_if(shown, [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, '?');
  return shown;
}

std::string title_of(const Trace& trace, const std::vector<std::string>& paths) {
  return trace.name.empty() ? paths[0] : trace.name;
}

void print_title(const Trace& trace, const std::vector<std::string>& paths) {
  fmt::print("{:?}: {}, {} of gradients\n", title_of(trace, paths), counted(trace.parameters.size(), "parameter"),
             format_bytes(static_cast<double>(gradient_bytes(trace.parameters))));
}

void flush_report() {
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "cannot write the report");
}

}  // namespace gradsync::cli
