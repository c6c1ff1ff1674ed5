#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace gradsync::detail {

/// Splits a log into lines of words, whatever terminal, web page or log collector it has been through.
///
/// A word is made of ASCII letters, digits and `._+-/`. All else separates words, and so do colour codes, HTML's tags
/// and entities, and backslash escapes. `<br>`, `\n` written out, and a carriage return each end a line.
class LogTokenizer {
 public:
  explicit LogTokenizer(std::string_view text) : unread_(text) {}

  /// Moves to the next line, and returns false at the end.
  bool next();
  [[nodiscard]] const std::vector<std::string>& words() const { return words_; }
  /// The current line's number in the file, counted from 1.
  [[nodiscard]] std::size_t number() const { return number_; }

 private:
  std::string_view unread_;
  std::vector<std::string> words_;
  std::size_t number_ = 0;
  std::size_t newlines_ = 0;
};

}  // namespace gradsync::detail
