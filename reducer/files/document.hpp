// What plan files and model files share.
#pragma once

#include <string>
#include <string_view>

#include <gradsync/error.hpp>

#include "reducer/files/json.hpp"

namespace gradsync::detail {

/// The text of a file in UTF-8 or UTF-16 that may be gzipped, without the fences of a Markdown code block. Throws
/// `FileError`.
std::string read_document(const std::string& path);
/// Rejects another format, or a later version than 1.
void check_format(const json::Value& document, std::string_view format);
std::string format_document(const nlohmann::ordered_json& document);

/// Returns `read(text)` for the file's text, and names the file in whatever is wrong with that.
template <class Read>
auto interpret_file(const std::string& path, Read read) {
  const std::string text = read_document(path);
  try {
    return read(text);
  } catch (const Error& error) {
    throw FileError(path + ": " + error.what());
  }
}

}  // namespace gradsync::detail
