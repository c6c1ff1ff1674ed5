#include "tools/cli/common/output_file.hpp"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <csignal>
#include <memory>
#include <random>
#include <system_error>

#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {
namespace {

namespace fs = std::filesystem;

/// Whether the path is a device, pipe or descriptor. Those are appended to, and never replaced by a rename.
bool is_stream(const std::string& path) {
  std::error_code missing;
  return fs::is_other(path, missing) || path.starts_with("/dev/std") || path.starts_with("/dev/fd/");
}

/// A temporary file that is removed on destruction. Signals that would leave it behind are blocked meanwhile.
class TemporaryFile {
 public:
  explicit TemporaryFile(const fs::path& folder)
      : path_(folder / fmt::format(".gradsync-{:08x}", std::random_device()())) {
    sigset_t signals{};
    sigemptyset(&signals);
    for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGXFSZ}) sigaddset(&signals, number);
    pthread_sigmask(SIG_BLOCK, &signals, &mask_);
  }
  ~TemporaryFile() {
    unlink(path_.c_str());
    pthread_sigmask(SIG_SETMASK, &mask_, nullptr);
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  sigset_t mask_{};
};

}  // namespace

OutputFile::OutputFile(std::string_view flag, const std::string& path, std::span<const std::string> others)
    : gzipped_(path.ends_with(".gz")) {
  if (path.empty()) return;
  std::error_code error;
  const auto resolved = [&](const std::string& name) { return fs::weakly_canonical(fs::absolute(name), error); };
  const bool is_device = is_stream(path);
  path_ = is_device ? fs::path(path) : resolved(path);
  if (!is_device && error) throw BadInput(fmt::format("{}: cannot write {}: {}", flag, path, error.message()));
  for (const std::string& other : others) {
    if (!other.empty() && !is_device && (resolved(other) == path_ || fs::equivalent(other, path_, error))) {
      throw BadInput(fmt::format("{}: {} is another of this command's files, and would be overwritten", flag, path));
    }
  }
  if (fs::is_directory(path_, error))
    throw BadInput(fmt::format("{}: {} is a folder, and a file is needed", flag, path));
  if (access((is_device ? path_ : path_.parent_path() / "").c_str(), W_OK) != 0) {
    throw BadInput(fmt::format("{}: cannot write {}: {}", flag, path, std::generic_category().message(errno)));
  }
}

void OutputFile::write(const std::function<void(const Append&)>& produce) const {
  if (!wanted()) return;
  const auto require = [&](bool fine) {
    if (!fine) throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
  };
  const auto write_to = [&](const fs::path& target, const char* mode) {
    std::unique_ptr<gzFile_s, int (*)(gzFile)> file(
        gzopen(target.c_str(), fmt::format("{}{}", mode, gzipped_ ? "" : "T").c_str()), gzclose);
    require(file != nullptr);
    produce([&](std::string_view text) { require(gzfwrite(text.data(), 1, text.size(), file.get()) == text.size()); });
    require(gzclose(file.release()) == Z_OK);
  };
  if (is_stream(path_)) return write_to(path_, "ae");
  const TemporaryFile temporary(path_.parent_path());
  write_to(temporary.path(), "wxe");
  require(std::rename(temporary.path().c_str(), path_.c_str()) == 0);
}

}  // namespace gradsync::cli
