#pragma once

#include <zlib.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace gradsync::detail {

/// Reads a file line by line, gzipped or not. Throws `FileError`.
class LineReader {
 public:
  /// `budget_bytes` is how much may still be read, after unzipping. It is shared by the files of one recording.
  LineReader(std::string path, std::size_t& budget_bytes);

  /// Moves to the next line that is not blank, and returns false at the end.
  bool next();
  /// Returns the unread remainder unchanged. It may be at most `limits::kLineBytes` long.
  std::string rest();

  [[nodiscard]] std::string_view line() const { return line_; }
  /// Whether the current line is the last one and lacks its newline.
  [[nodiscard]] bool unterminated() const { return unterminated_; }
  /// Whether the gzip stream is truncated.
  [[nodiscard]] bool gzip_cut_short() const { return gzip_cut_short_; }
  /// The position for error messages, as `file:line`.
  [[nodiscard]] std::string place() const;

 private:
  bool refill();

  std::string path_;
  std::size_t& budget_bytes_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  std::vector<char> block_;
  std::string_view unread_;
  std::string line_;
  std::size_t number_ = 0;
  bool unterminated_ = false;
  bool gzip_cut_short_ = false;
};

}  // namespace gradsync::detail
