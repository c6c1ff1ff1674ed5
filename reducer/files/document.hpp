// Reading and writing the JSON documents that hold bucket plans and cost models.
#pragma once

#include <string>
#include <string_view>

#include <gradsync/error.hpp>

#include "reducer/files/json.hpp"

namespace gradsync::detail {

/// Reads a UTF-8 or UTF-16 file, gzipped or not, and blanks out Markdown code fences. Throws `FileError`.
std::string read_document(const std::string& path);
/// Rejects a document whose "format" is not `format`, or whose "version" is not from 1 to `latest`.
void check_format(const json::Value& document, std::string_view format, int latest = 1);
std::string format_document(const nlohmann::ordered_json& document);

/// Returns `read(text)` for the file's text. An error is rethrown as a `FileError` that starts with the path.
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
