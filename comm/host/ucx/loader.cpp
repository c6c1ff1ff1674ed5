#include "comm/host/ucx/loader.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "comm/base/reject.hpp"
#include "comm/health/failure.hpp"

namespace gradsync::detail::ucx {
namespace {

/// For a scope, adds the variables that keep UCX out of the rest of the process, except where the user has set them.
/// `setenv` could free the environment under another thread's `getenv`, so this swaps in a copy that is never freed.
class QuietEnvironment {
 public:
  QuietEnvironment() {
    for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) entries_->push_back(*entry);
    add({"UCX_MEM_EVENTS=no", "UCX_MEM_MMAP_HOOK_MODE=none", "UCX_MEM_CUDA_HOOK_MODE=none"});
    add({"UCX_HANDLE_ERRORS=none", "UCX_ERROR_SIGNALS="});
    add({"UCX_DEBUG_SIGNO=0"});
    // UCX would write to standard output whenever a peer goes away.
    add({"UCX_LOG_LEVEL=fatal"});
    entries_->push_back(nullptr);
    keep_forever(entries_);
    environ = entries_->data();
  }
  ~QuietEnvironment() {
    if (environ == entries_->data()) environ = original_;
  }
  QuietEnvironment(const QuietEnvironment&) = delete;
  QuietEnvironment& operator=(const QuietEnvironment&) = delete;

 private:
  /// Adds the assignments up to the first whose variable the user has set.
  void add(std::initializer_list<std::string_view> assignments) {
    for (const std::string_view assignment : assignments) {
      if (std::getenv(std::string(assignment.substr(0, assignment.find('='))).c_str()) != nullptr) return;
      entries_->push_back(const_cast<char*>(std::to_address(assignment.begin())));
    }
  }

  char** original_ = environ;
  std::shared_ptr<std::vector<char*>> entries_ = std::make_shared<std::vector<char*>>();
};

/// A wheel has this empty library beside its module. It depends on the wheel's own copy of UCX.
std::string bundled_library() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&api), &self);
  return std::filesystem::path(self.dli_fname == nullptr ? "" : self.dli_fname).replace_filename("libgradsync_ucx.so");
}

void* open_library() {
  const QuietEnvironment quiet;
  std::string reason;
  for (const std::string& file : std::array<std::string, 3>{bundled_library(), "libucp.so.0", GRADSYNC_UCX_AT_BUILD}) {
    if (void* handle = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
    reason = dlerror();
  }
  reject("init: UCX was not found; install it (on Debian, libucx0), or put its folder on LD_LIBRARY_PATH ({})", reason);
}

void* find_function(void* handle, const char* name) {
  void* function = dlsym(handle, name);
  if (function == nullptr) reject("init: the UCX that is installed lacks {}; gradsync needs 1.13 or later", name);
  return function;
}

}  // namespace

const Api& api() {
  static const Api functions = [] {
    void* handle = open_library();
    Api found;
#define GRADSYNC_UCX_LOOK_UP(name) found.name = reinterpret_cast<decltype(found.name)>(find_function(handle, #name));
    GRADSYNC_UCX_FUNCTIONS(GRADSYNC_UCX_LOOK_UP)
    return found;
  }();
  return functions;
}

}  // namespace gradsync::detail::ucx
