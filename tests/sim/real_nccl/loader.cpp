#include "tests/sim/real_nccl/loader.hpp"

#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "tests/sim/hosts.hpp"
#include "tests/sim/real_nccl/shared_object.hpp"
#include "tests/sim/real_nccl/simulated_host.hpp"

namespace gradsync::sim::simulated_host {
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

/// Raises the limit on open files, because each simulated cuMemCreate allocation is an open file.
void allow_many_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

/// Replaces ncclProxySaveOp, which hands a kernel's network transfers to NCCL's proxy thread. That thread would wait
/// for ever for a kernel that does not run, and the communicator's shutdown would wait for the thread.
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
    set_host_id();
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

/// This runs before `main`, because the environment can be changed safely only while there is one thread.
[[gnu::constructor]] void load_before_main() { loaded(); }

}  // namespace

void* real_function(const char* name) { return loaded().exported(name); }

}  // namespace gradsync::sim::simulated_host
