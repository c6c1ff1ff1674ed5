#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace gradsync::test {

/// A temporary folder for this process. The destructor removes it with its contents.
class Files {
 public:
  Files() { std::filesystem::create_directories(folder_); }
  ~Files() { std::filesystem::remove_all(folder_); }
  Files(const Files&) = delete;
  Files& operator=(const Files&) = delete;

  /// Writes `text` to a new file, and returns its path.
  std::string add(const std::string& text) {
    std::string path = folder_ / ("file" + std::to_string(count_++));
    std::ofstream(path, std::ios::binary) << text;
    return path;
  }

 private:
  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("gradsync-files-" + std::to_string(getpid()));
  int count_ = 0;
};

}  // namespace gradsync::test
