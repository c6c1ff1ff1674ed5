#include <gradsync/store.hpp>

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <sstream>
#include <system_error>

#include "comm/base/reject.hpp"

namespace gradsync {
namespace {

/// A store with one file for each key. It keeps a spare file descriptor, so that a rank that has run out of descriptors
/// can still answer the other ranks and is not reported as dead.
class DirectoryStore {
 public:
  explicit DirectoryStore(const std::string& path) : directory_(std::filesystem::absolute(path)) {}
  ~DirectoryStore() { close(reserve_); }

  void set(const std::string& key, const std::string& value) {
    std::filesystem::rename(write_temporary(key, value), directory_ / key);
  }

  // Making a link fails if the name exists, also on NFS. There it may even report that after it has succeeded.
  std::string set_if_absent(const std::string& key, const std::string& value) {
    const auto temporary = write_temporary(key, value);
    const int error = link(temporary.c_str(), (directory_ / key).c_str()) == 0 ? 0 : errno;
    std::filesystem::remove(temporary);
    if (auto holds = get(key)) return *holds;
    throw std::system_error(error, std::generic_category(), "cannot write " + (directory_ / key).string());
  }

  /// A value gets its name only once it has been written, so that a reader never sees half of it.
  std::filesystem::path write_temporary(const std::string& key, const std::string& value) {
    std::filesystem::create_directories(directory_);
    auto temporary = directory_ / fmt::format(".{}.{:x}", key, std::random_device()());
    const int error = with_descriptor([&] {
      std::ofstream file(temporary, std::ios::binary);
      file << value;
      file.close();
      return file ? 0 : errno;
    });
    if (error != 0) throw std::system_error(error, std::generic_category(), "cannot write " + temporary.string());
    return temporary;
  }

  std::optional<std::string> get(const std::string& key) {
    std::ostringstream value;
    const int error = with_descriptor([&] {
      const std::ifstream file(directory_ / key, std::ios::binary);
      if (!file) return errno;
      value << file.rdbuf();
      return 0;
    });
    // NFS reports a file that has just been replaced as stale.
    if (error == ENOENT || error == ESTALE) return std::nullopt;
    if (error != 0)
      throw std::system_error(error, std::generic_category(), "cannot read " + (directory_ / key).string());
    return value.str();
  }

 private:
  static int open_reserve() { return open("/", O_PATH | O_CLOEXEC); }

  /// Calls `use`, which opens and closes a file and returns 0 or `errno`. Retries with the spare descriptor if needed.
  template <class Use>
  int with_descriptor(Use use) {
    int error = use();
    if (error != EMFILE && error != ENFILE) return error;
    const std::lock_guard lock(mutex_);
    close(reserve_);
    error = use();
    reserve_ = open_reserve();
    return error;
  }

  std::filesystem::path directory_;
  std::mutex mutex_;
  int reserve_ = open_reserve();
};

}  // namespace

Store directory_store(const std::string& path) {
  if (path.empty()) detail::reject("directory_store: the path is empty");
  const auto store = std::make_shared<DirectoryStore>(path);
  return {.set = [store](const std::string& key, const std::string& value) { store->set(key, value); },
          .get = [store](const std::string& key) { return store->get(key); },
          .set_if_absent = [store](const std::string& key,
                                   const std::string& value) { return store->set_if_absent(key, value); }};
}

Store memory_store() {
  struct Shared {
    std::mutex mutex;
    std::map<std::string, std::string> values;
  };
  const auto shared = std::make_shared<Shared>();
  return {.set =
              [shared](const std::string& key, const std::string& value) {
                const std::lock_guard lock(shared->mutex);
                shared->values[key] = value;
              },
          .get = [shared](const std::string& key) -> std::optional<std::string> {
            const std::lock_guard lock(shared->mutex);
            const auto found = shared->values.find(key);
            return found == shared->values.end() ? std::nullopt : std::optional(found->second);
          },
          .set_if_absent =
              [shared](const std::string& key, const std::string& value) {
                const std::lock_guard lock(shared->mutex);
                return shared->values.try_emplace(key, value).first->second;
              }};
}

}  // namespace gradsync
