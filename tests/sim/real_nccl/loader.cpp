#include "tests/sim/real_nccl/loader.hpp"

#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tests/sim/hosts.hpp"
#include "tests/sim/real_nccl/pretend_host.hpp"
#include "tests/sim/real_nccl/shared_object.hpp"

namespace gradsync::sim::pretend {
namespace {

constexpr int kSkipped = 77;

void keep_to_loopback() {
  for (const auto& [name, value] : {std::pair{"NCCL_SOCKET_IFNAME", "lo"},
                                    {"NCCL_SOCKET_FAMILY", "AF_INET"},
                                    {"NCCL_NET", "Socket"},
                                    {"NCCL_NET_PLUGIN", "none"},
                                    {"NCCL_IB_DISABLE", "1"},
                                    {"NCCL_RAS_ENABLE", "0"},
                                    {"NCCL_MNNVL_ENABLE", "0"}}) {
    setenv(name, value, 1);
  }
  unsetenv("NCCL_COMM_ID");
}

/// Each piece of device memory is an open file here.
void allow_many_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// Takes the place of ncclProxySaveOp, which hands a kernel's network transfers to NCCL's proxy thread. That thread
/// would wait for ever for a kernel that does not run, and so would the communicator's shutdown.
ncclResult_t skip_transfer(void* /*communicator*/, void* /*transfer*/, bool* is_needed) {
  answer(is_needed, false);
  return ncclSuccess;
}

void* proxy_function(std::string_view name) {
  return look_up(name, {{"_Z15ncclProxySaveOpP8ncclCommP11ncclProxyOpPb", skip_transfer}});
}

SharedObject* load() {
  const char* chosen = std::getenv("GRADSYNC_SIM_NCCL");
  const std::string path = chosen != nullptr ? chosen : GRADSYNC_NCCL_LIBRARY;
  try {
    keep_to_loopback();
    allow_many_files();
    pose_as_host();
    auto* const library = new SharedObject(path);
    if (library->exported("ncclGetVersion") == nullptr) throw std::runtime_error("it is not NCCL");
    if (library->redirect_functions(runtime_function) == 0) {
      throw Unpatchable("it is stripped, so its copy of the CUDA runtime cannot be found; NVIDIA's wheels are not");
    }
    if (library->redirect_functions(proxy_function) == 0) throw std::runtime_error("it has no ncclProxySaveOp");
    library->redirect_imports(system_function);
    return library;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "cannot run %s without a GPU: %s\n", path.c_str(), error.what());
    std::_Exit(dynamic_cast<const Unpatchable*>(&error) != nullptr ? kSkipped : EXIT_FAILURE);
  }
}

SharedObject& loaded() {
  static SharedObject* const library = load();
  return *library;
}

/// The environment can be changed safely only before there are other threads.
[[gnu::constructor]] void load_before_main() { loaded(); }

}  // namespace

void* real_function(const char* name) { return loaded().exported(name); }

}  // namespace gradsync::sim::pretend
