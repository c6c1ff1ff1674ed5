#include "reducer/files/document.hpp"

#include <fmt/format.h>
#include <iconv.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "comm/base/reject.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/files/line_reader.hpp"

namespace gradsync::detail {
namespace {

/// Windows PowerShell writes UTF-16 when it redirects a program's output.
std::string from_utf16(std::string bytes, const std::string& path) {
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw FileError(fmt::format("{}: cannot convert UTF-16: {}", path, std::generic_category().message(errno)));
  }
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 1) throw FileError(fmt::format("{}: its UTF-16 is damaged at byte {}", path, bytes.size() - unread));
  text.resize(text.size() - room);
  return text;
}

/// Overwrites Markdown code fences with spaces, so that errors still give the right line and column.
void blank_fences(std::string& text) {
  for (std::size_t at = text.find("```"); at != std::string::npos; at = text.find("```", at + 3)) {
    if (at > 0 && text[at - 1] != '\n') continue;
    const std::size_t length = std::min(text.find_first_not_of("`abcdefghijklmnopqrstuvwxyz", at), text.size()) - at;
    text.replace(at, length, length, ' ');
  }
}

}  // namespace

std::string read_document(const std::string& path) {
  std::size_t budget_bytes = limits::kTotalBytes;
  std::string text = LineReader(path, budget_bytes).rest();
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = from_utf16(std::move(text), path);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  blank_fences(text);
  if (text.find_first_not_of(" \t\r\n") == std::string::npos) throw FileError(path + ":1: the file is empty");
  return text;
}

void check_format(const json::Value& document, std::string_view format, int latest) {
  if (const std::string found = json::text(document, "format"); found != format) {
    reject(R"(its "format" is {:?}, and not "{}")", found.substr(0, 40), format);
  }
  if (const std::int64_t version = json::integer(document, "version", 1, json::kLargestInteger); version > latest) {
    reject("it has version {} of {}, but this gradsync reads only {}", version, format,
           latest == 1 ? "version 1" : fmt::format("up to version {}", latest));
  }
}

std::string format_document(const nlohmann::ordered_json& document) {
  return document.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace gradsync::detail
