// Splits a log into lines of words, whatever terminal, web page or log collector it has been through.
//
// A word is made of ASCII letters, digits and `._+-/`. All else separates words, and so do colour codes, HTML's tags
// and entities, and backslash escapes. `<br>`, `\n` written out, and a carriage return each end a line.
#include <array>
#include <utility>

#include "comm/base/reject.hpp"
#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {
namespace {

constexpr std::size_t kMaxWordsInLine = 1 << 20;

/// How terminals, web pages and log collectors write a newline, a minus sign and an ellipsis.
constexpr std::array<std::string_view, 7> kLineEnds{"\n", "\r", "\\n", "<br>", "<br/>", "<br />", "&#10;"};
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kSpellings{
    {{"&#45;", "-"}, {"\u2212", "-"}, {"\u2013", "-"}, {"&hellip;", "..."}, {"\u2026", "..."}}};

bool is_ascii_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

bool is_word_character(char c) {
  return is_ascii_letter(c) || (c >= '0' && c <= '9') || std::string_view("._+-/").find(c) != std::string_view::npos;
}

/// The length of the ANSI colour code, HTML tag, HTML entity or backslash escape that starts `text`, or else 1.
std::size_t separator_length(std::string_view text) {
  const auto through = [&](std::string_view stops, std::size_t max) -> std::size_t {
    const std::size_t end = text.substr(0, max).find_first_of(stops, 1);
    return end != std::string_view::npos && text[end] == stops[0] ? end + 1 : 1;
  };
  if (text.size() < 2) return 1;
  if (text.starts_with("\x1B[")) return std::min(text.find_first_not_of("0123456789;?", 2), text.size() - 1) + 1;
  if (text[0] == '<' && (is_ascii_letter(text[1]) || text[1] == '/')) return through("><\n", 400);
  if (text[0] == '&') return through(";& \n", 10);
  if (text.starts_with("\\u")) return std::min<std::size_t>(text.size(), 6);
  return text.starts_with("\\t") || text.starts_with("\\r") ? 2 : 1;
}

/// Returns the length of the first character or escape sequence, and its plain text. A separator becomes a space.
std::pair<std::size_t, std::string_view> first_piece(std::string_view text) {
  if (text[0] == ' ' || is_word_character(text[0])) return {1, text.substr(0, 1)};
  for (const std::string_view end : kLineEnds) {
    if (text.starts_with(end)) return {end.size(), "\n"};
  }
  for (const auto& [spelling, meaning] : kSpellings) {
    if (text.starts_with(spelling)) return {spelling.size(), meaning};
  }
  return {separator_length(text), " "};
}

}  // namespace

void for_each_line(std::string_view text, const std::function<void(Words, std::size_t)>& read) {
  std::vector<std::string> words;
  for (std::size_t newlines = 0; !text.empty(); words.clear()) {
    const std::size_t number = newlines + 1;
    for (bool in_word = false; !text.empty();) {
      const auto [length, meaning] = first_piece(text);
      if (text[0] == '\n') ++newlines;
      text.remove_prefix(length);
      if (meaning == "\n") break;
      if (meaning != " ") (in_word ? words.back() : words.emplace_back()) += meaning;
      in_word = meaning != " ";
      if (words.size() > kMaxWordsInLine) reject("line {} has more words than the limit of 2^20", number);
    }
    read(words, number);
  }
}

}  // namespace gradsync::detail::nccl_log
