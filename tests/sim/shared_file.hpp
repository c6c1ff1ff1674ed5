#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace gradsync::sim {

/// Zeroed memory that the ranks of a communicator share, whether they are threads or processes. It is a mapped
/// temporary file, which the last rank to join removes.
class SharedFile {
 public:
  SharedFile(const std::string& name, int ranks, std::size_t size_bytes);
  ~SharedFile();
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  [[nodiscard]] void* data() const;

  void join();
  [[nodiscard]] bool all_joined() const;
  void leave();
  [[nodiscard]] bool all_left() const;

 private:
  struct Header;

  std::filesystem::path path_;
  int ranks_;
  std::size_t mapped_bytes_;
  Header* header_ = nullptr;
};

}  // namespace gradsync::sim
