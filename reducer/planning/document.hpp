// What plan files and model files share.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include <gradsync/error.hpp>

namespace gradsync::detail {

/// The text of a file that may be gzipped, without its blank lines. Throws `FileError`.
std::string read_document(const std::string& path);
/// Refuses what is nested too deeply.
nlohmann::json parse_document(std::string_view text);
/// Refuses another format, or a later version than 1.
void check_format(const nlohmann::json& document, std::string_view format);
std::string format_document(const nlohmann::ordered_json& document);

/// Returns `read(text)` for the file's text, and names the file in whatever is wrong with that.
template <class Read>
auto interpret_file(const std::string& path, Read read) {
  const std::string text = read_document(path);
  try {
    return read(text);
  } catch (const UsageError& error) {
    throw FileError(path + ": " + error.what());
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    throw FileError(path + ": " + std::string(what.substr(what.find(' ') + 1, 300)));
  }
}

}  // namespace gradsync::detail
