#include "tests/sim/shared_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "tests/sim/state.hpp"

namespace gradsync::sim {

struct alignas(64) SharedFile::Header {
  std::atomic<int> joined;
  std::atomic<int> left;
};

SharedFile::SharedFile(const std::string& name, int ranks, std::size_t size_bytes)
    : path_(std::filesystem::temp_directory_path() / name), ranks_(ranks), mapped_bytes_(sizeof(Header) + size_bytes) {
  const int file = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (file < 0 || ftruncate(file, static_cast<off_t>(mapped_bytes_)) != 0) misuse("cannot make a temporary file");
  void* base = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (base == MAP_FAILED) misuse("cannot map a temporary file");
  close(file);
  header_ = static_cast<Header*>(base);
}

SharedFile::~SharedFile() {
  if (!all_joined()) unlink(path_.c_str());
  munmap(header_, mapped_bytes_);
}

void* SharedFile::data() const { return header_ + 1; }

void SharedFile::join() {
  if (++header_->joined == ranks_) unlink(path_.c_str());
}

bool SharedFile::all_joined() const { return header_->joined == ranks_; }
void SharedFile::leave() { ++header_->left; }
bool SharedFile::all_left() const { return header_->left == ranks_; }

}  // namespace gradsync::sim
