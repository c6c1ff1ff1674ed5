#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace gradsync::cli {

/// A file that a command will write: whole or not at all, and gzipped if its name ends in `.gz`.
class OutputFile {
 public:
  using Append = std::function<void(std::string_view)>;

  /// Throws `BadInput` if it cannot be written, or is one of `others`, so that no work is done in vain. With an empty
  /// path, nothing is wanted.
  OutputFile(std::string_view flag, const std::string& path, std::span<const std::string> others);

  [[nodiscard]] bool wanted() const { return !path_.empty(); }
  void write(const std::function<void(const Append&)>& produce) const;
  void write(std::string_view text) const {
    write([&](const Append& append) { append(text); });
  }

 private:
  std::filesystem::path path_;
  bool gzipped_;
};

}  // namespace gradsync::cli
