#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

namespace gradsync::cli {

/// An output file that is written atomically, and gzipped if its name ends in `.gz`.
class OutputFile {
 public:
  using Append = std::function<void(std::string_view)>;

  /// Checks the path before any work is done: throws `BadInput` if it is not writable or is one of `others`. An empty
  /// path means that the user did not ask for this file, and `write` does nothing.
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
