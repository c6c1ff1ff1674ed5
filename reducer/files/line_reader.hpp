#pragma once

#include <fmt/core.h>
#include <zlib.h>

#include <cerrno>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <gradsync/error.hpp>

#include "reducer/files/limits.hpp"

namespace gradsync::detail {

/// Reads a file line by line, gzipped or not. Throws `FileError`.
class LineReader {
 public:
  /// `budget_bytes` is how much may still be read, after unzipping. It is shared by the files of one recording.
  LineReader(std::string path, std::size_t& budget_bytes)
      : path_(std::move(path)),
        budget_bytes_(budget_bytes),
        file_(gzopen(path_.c_str(), "rbe"), gzclose),
        block_(1 << 16) {
    if (!file_) throw FileError(fmt::format("{}: {}", path_, std::generic_category().message(errno)));
  }

  /// Moves to the next line that is not blank, and returns false at the end.
  bool next() {
    while (!unterminated_) {
      line_.clear();
      ++number_;
      for (std::size_t end = std::string_view::npos; end == std::string_view::npos;) {
        unterminated_ = unread_.empty() && !refill();
        if (unterminated_) break;
        end = unread_.find('\n');
        line_ += unread_.substr(0, end);
        unread_.remove_prefix(end == std::string_view::npos ? unread_.size() : end + 1);
        if (line_.size() > limits::kLineBytes) {
          throw FileError(
              fmt::format("{}: the line is longer than the limit of {} MiB", place(), limits::kLineBytes >> 20));
        }
      }
      const std::size_t start = line_.starts_with("\xEF\xBB\xBF") ? 3 : 0;
      if (line_.find_first_not_of(" \t\r", start) != std::string::npos) return true;
    }
    return false;
  }

  /// Returns the unread remainder unchanged. It may be at most `limits::kLineBytes` long.
  std::string rest() {
    std::string bytes;
    while (!unread_.empty() || refill()) {
      bytes += std::exchange(unread_, {});
      if (bytes.size() > limits::kLineBytes) {
        throw FileError(fmt::format("{}: it is longer than the limit of {} MiB", path_, limits::kLineBytes >> 20));
      }
    }
    return bytes;
  }

  [[nodiscard]] std::string_view line() const { return line_; }
  /// Whether the current line is the last one and lacks its newline.
  [[nodiscard]] bool unterminated() const { return unterminated_; }
  /// Whether the gzip stream is truncated.
  [[nodiscard]] bool gzip_cut_short() const { return gzip_cut_short_; }

  /// The position for error messages, as `file:line`.
  [[nodiscard]] std::string place() const { return number_ == 0 ? path_ : fmt::format("{}:{}", path_, number_); }

 private:
  bool refill() {
    const int size = gzread(file_.get(), block_.data(), static_cast<unsigned>(block_.size()));
    const int system_error = errno;
    int status = Z_OK;
    gzerror(file_.get(), &status);
    gzip_cut_short_ = status == Z_BUF_ERROR;
    if (status == Z_ERRNO) throw FileError(fmt::format("{}: {}", path_, std::generic_category().message(system_error)));
    if (size < 0) throw FileError(place() + ": the gzip data is damaged");
    unread_ = {block_.data(), static_cast<std::size_t>(size)};
    if (unread_.size() > budget_bytes_) {
      throw FileError(
          fmt::format("{}: the trace is longer than the limit of {} MiB", place(), limits::kTotalBytes >> 20));
    }
    budget_bytes_ -= unread_.size();
    return size > 0;
  }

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
