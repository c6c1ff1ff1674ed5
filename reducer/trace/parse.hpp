// Parses single lines of a trace. Errors give only the cause; the caller adds the file and line.
#pragma once

#include <string_view>

#include <gradsync/trace.hpp>

namespace gradsync::detail {

struct Header {
  Trace trace;
  /// Whether each rank counted its own passes, so that `align_ranks` must renumber them.
  bool numbered_by_rank = false;
};

Header parse_header(std::string_view line);
TracePass parse_pass(std::string_view line, const std::vector<Parameter>& parameters);

}  // namespace gradsync::detail
