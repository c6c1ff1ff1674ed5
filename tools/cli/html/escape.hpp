#pragma once

#include <string>
#include <string_view>

#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {

/// Escapes text for use between HTML or SVG tags. It is not safe inside attributes.
inline std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : printable(text)) {
    switch (letter) {
      case '&': safe += "&amp;"; break;
      case '<': safe += "&lt;"; break;
      case '>': safe += "&gt;"; break;
      default: safe += letter;
    }
  }
  return safe;
}

}  // namespace gradsync::cli
