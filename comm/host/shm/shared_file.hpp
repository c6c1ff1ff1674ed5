#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace gradsync::detail::host {

/// A file in memory that one rank of a host creates and the others open. Calls return 0 or an errno.
class SharedFile {
 public:
  enum class Route : std::uint8_t {
    /// A memfd, opened through its creator's /proc/PID/fd. It never has a name and takes no room in /dev/shm.
    descriptor,
    /// A name in /dev/shm, for ranks that cannot see each other's processes. It is removed while the file is empty.
    name
  };

  /// `name` is the same on the ranks of a host, and is used by no other file.
  SharedFile(Route route, std::string name) : route_(route), name_(std::move(name)) {}
  ~SharedFile();
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;

  int create();
  /// Returns the creator's process id and descriptor, which the other ranks pass to `open`.
  [[nodiscard]] std::uint64_t address() const;
  int open(std::uint64_t address);
  /// Removes the file's name. Every rank calls this, so that the name goes even if the creator has died.
  void unlink() const;

  /// Whether the file may grow to this size, given that `ranks` ranks run on the host.
  [[nodiscard]] int check_room(std::size_t size_bytes, std::size_t ranks) const;
  /// Gives a part of the file its pages. Without this, a lack of them would show up later as SIGBUS.
  [[nodiscard]] int reserve(std::size_t offset, std::size_t size_bytes) const;

  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  [[nodiscard]] bool is_this_memfd(const std::string& link) const;

  Route route_;
  std::string name_;
  int descriptor_ = -1;
};

}  // namespace gradsync::detail::host
