#include "reducer/planning/document.hpp"

#include "comm/refuse.hpp"
#include "reducer/trace/limits.hpp"
#include "reducer/trace/line_reader.hpp"

namespace gradsync::detail {

std::string read_document(const std::string& path) {
  std::size_t budget_bytes = limits::kTotalBytes;
  std::string text;
  for (LineReader reader(path, budget_bytes); reader.next();) {
    (text += reader.line()) += '\n';
    if (text.size() > limits::kLineBytes) {
      throw FileError(fmt::format("{}: it is longer than the limit of {} MiB", path, limits::kLineBytes >> 20));
    }
  }
  if (text.empty()) throw FileError(path + ":1: the file is empty");
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

nlohmann::json parse_document(std::string_view text) {
  return nlohmann::json::parse(text, [](int depth, nlohmann::json::parse_event_t, const nlohmann::json&) {
    if (depth > limits::kNesting) refuse("it is nested more than {} deep", limits::kNesting);
    return true;
  });
}

void check_format(const nlohmann::json& document, std::string_view format) {
  if (!document.is_object() || document.value("format", "") != format) refuse(R"(its "format" is not "{}")", format);
  if (const nlohmann::json& version = document.at("version"); version != 1) {
    refuse("it has version {} of {}, but this gradsync reads only version 1", version.dump(), format);
  }
}

std::string format_document(const nlohmann::ordered_json& document) {
  return document.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace gradsync::detail
