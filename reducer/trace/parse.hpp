// One line of a trace into its struct. What is thrown gives the cause; the caller adds the place.
#pragma once

#include <string_view>

#include <gradsync/trace.hpp>

namespace gradsync::detail {

struct Header {
  /// Without passes.
  Trace trace;
  /// Each rank has numbered its passes by itself.
  bool numbered_by_rank = false;
};

Header parse_header(std::string_view line);
TracePass parse_pass(std::string_view line, std::size_t parameter_count);

}  // namespace gradsync::detail
