#include "comm/nccl/loader.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "comm/base/reject.hpp"

// Weak references, which are null unless the program is linked against NCCL. Unlike dlsym, they also find a static
// NCCL. NOLINTBEGIN(bugprone-macro-parentheses, readability-identifier-naming, misc-use-anonymous-namespace)
#define GRADSYNC_NCCL_WEAK(name) [[gnu::weakref(#name)]] static decltype(name) linked_##name;
GRADSYNC_NCCL_REQUIRED(GRADSYNC_NCCL_WEAK)
GRADSYNC_NCCL_OPTIONAL(GRADSYNC_NCCL_WEAK)
// NOLINTEND(bugprone-macro-parentheses, readability-identifier-naming, misc-use-anonymous-namespace)

namespace gradsync::detail::nccl {
namespace {

/// This is the first release with ncclCommSplit.
constexpr int kOldestVersion = NCCL_VERSION(2, 18, 1);

struct Library {
  Api api;
  /// True if the process had no NCCL until gradsync loaded this one.
  bool loaded_by_us = false;
};

/// Returns the file that holds `address`.
std::string file_of(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 && *info.dli_fname != '\0' ? info.dli_fname : "the program";
}

/// A copy of NCCL is known by the address of one function, which profilers have no reason to replace.
const void* identity_of(const Api& api) { return reinterpret_cast<const void*>(api.ncclCommCuDevice); }

/// A loaded file that is an NCCL or depends on one.
struct User {
  std::string file;
  const void* identity;
};

/// Lists them in the order of loading. This also sees files that were loaded with RTLD_LOCAL or under another name.
std::vector<User> find_users() {
  // The callback runs under a lock of the loader's, where dlopen could deadlock.
  std::vector<std::string> files;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* list) noexcept {
        static_cast<std::vector<std::string>*>(list)->emplace_back(info->dlpi_name);
        return 0;
      },
      &files);
  std::vector<User> users;
  for (const std::string& file : files) {
    void* handle = dlopen(file.empty() ? nullptr : file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    if (const void* identity = dlsym(handle, "ncclCommCuDevice")) users.push_back({file, identity});
    dlclose(handle);
  }
  return users;
}

Api linked_api() {
  Api api;
#define GRADSYNC_NCCL_COPY(name) api.name = &linked_##name;
  GRADSYNC_NCCL_REQUIRED(GRADSYNC_NCCL_COPY)
  GRADSYNC_NCCL_OPTIONAL(GRADSYNC_NCCL_COPY)
  return api;
}

Api api_of(void* handle) {
  Api api;
#define GRADSYNC_NCCL_LOOK_UP(name) api.name = reinterpret_cast<decltype(api.name)>(dlsym(handle, #name));
  GRADSYNC_NCCL_REQUIRED(GRADSYNC_NCCL_LOOK_UP)
  GRADSYNC_NCCL_OPTIONAL(GRADSYNC_NCCL_LOOK_UP)
  return api;
}

/// No handle is ever closed, because NCCL's threads may outlive every group.
Library find_library(std::string_view call) {
  if (const Api linked = linked_api(); identity_of(linked) != nullptr) return {linked};
  for (const User& user : find_users()) {
    if (void* handle = dlopen(user.file.empty() ? nullptr : user.file.c_str(), RTLD_LAZY | RTLD_NOLOAD))
      return {api_of(handle)};
  }
  std::string reasons;
  for (const char* file : {"libnccl.so.2", GRADSYNC_NCCL_AT_BUILD}) {
    if (void* handle = dlopen(file, RTLD_NOW | RTLD_LOCAL)) return {api_of(handle), true};
    reasons += fmt::format("{}{}", reasons.empty() ? "" : "; ", dlerror());
  }
  reject("{}: NCCL was not found; install it, or put the folder of libnccl.so.2 on LD_LIBRARY_PATH ({})", call,
         reasons);
}

void require_version(const Api& api, std::string_view call) {
  int version = 0;
  api.ncclGetVersion(&version);
  if (version >= kOldestVersion) return;
  reject("{}: gradsync needs NCCL 2.18.1 or later, but this process has loaded {}.{}.{} from {}", call, version / 10000,
         version / 100 % 100, version % 100, file_of(reinterpret_cast<const void*>(api.ncclGetVersion)));
}

void require_usable(const Api& api, std::string_view call) {
  // An old release lacks functions too, and its version is the better explanation.
  if (api.ncclGetVersion != nullptr) require_version(api, call);
  const std::string file = identity_of(api) == nullptr ? "libnccl.so.2" : file_of(identity_of(api));
#define GRADSYNC_NCCL_PRESENCE(name) std::pair{#name, api.name != nullptr},
  for (const auto& [name, present] : {GRADSYNC_NCCL_REQUIRED(GRADSYNC_NCCL_PRESENCE)}) {
    if (!present) reject("{}: the NCCL in {} lacks {}; link a static NCCL with --whole-archive", call, file, name);
  }
}

const Library& library(std::string_view call) {
  // It has no destructor, so a group with static storage may use it during exit.
  static const Library chosen = [call] {
    const Library found = find_library(call);
    require_usable(found.api, call);
    return found;
  }();
  return chosen;
}

}  // namespace

const Api& api(std::string_view call) { return library(call).api; }

void require_supported_version(std::string_view call) { require_version(api(call), call); }

void require_callers_library(std::string_view call) {
  constexpr std::string_view kAdvice = "link the program against libnccl.so.2, or load that before the first group";
  const std::vector<User> users = find_users();
  if (users.empty() && identity_of(linked_api()) == nullptr)
    reject("{}: the NCCL that made the communicator is not visible in this process; {}", call, kAdvice);

  const Library& ours = library(call);
  const std::string file = file_of(identity_of(ours.api));
  for (const User& user : users) {
    if (user.identity == identity_of(ours.api)) continue;
    reject("{}: this process has two copies of NCCL, {} and {}, and either may have made the communicator", call, file,
           file_of(user.identity));
  }
  if (ours.loaded_by_us && std::ranges::all_of(users, [&](const User& user) { return user.file == file; })) {
    reject(
        "{}: gradsync itself has loaded {} and nothing else depends on it, so another NCCL may have made the "
        "communicator; {}",
        call, file, kAdvice);
  }
}

}  // namespace gradsync::detail::nccl
