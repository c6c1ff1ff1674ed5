// Measures what a rank of a group from `init` costs beside its collectives: calls of the store, connections, and the
// threads and processor time of idle splits. Run it with `gradsync run -n RANKS start-costs FOLDER [SPLITS]`.
#include <fmt/core.h>

#include <atomic>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>
#include <sstream>
#include <thread>

#include <gradsync/init.hpp>

namespace {

using namespace std::chrono_literals;

/// Returns the number of this process's established TCP connections.
int count_connections() {
  std::set<std::string> own;
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    own.insert(std::filesystem::read_symlink(entry, gone));
  int count = 0;
  std::ifstream table("/proc/self/net/tcp");
  for (std::string line; std::getline(table, line);) {
    std::istringstream words(line);
    const std::vector<std::string> columns(std::istream_iterator<std::string>(words), {});
    if (columns.size() > 9 && columns[3] == "01" && own.contains("socket:[" + columns[9] + "]")) ++count;
  }
  return count;
}

void report(const gradsync::ProcessGroup& group, const char* what, double value) {
  group.allreduce(gradsync::Buffer{&value, 1, gradsync::DType::f64}, {.op = gradsync::ReduceOp::max}).wait();
  if (group.rank() == 0) fmt::print("{}: at most {:.3g}\n", what, value);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("usage: start-costs FOLDER [SPLITS]");
  setenv("GRADSYNC_HOST_ID", std::to_string(gradsync::launch().rank).c_str(), 1);
  // A first group makes the ranks arrive together, since a rank that waits for another polls the store.
  gradsync::init().barrier();
  static std::atomic<int> calls = 0;
  const gradsync::Store files = gradsync::directory_store(argv[1]);
  gradsync::InitOptions options;
  options.store.set = [=](const auto& key, const auto& value) { ++calls, files.set(key, value); };
  options.store.get = [=](const auto& key) { return ++calls, files.get(key); };
  const gradsync::ProcessGroup group = gradsync::init(options);
  const int calls_at_start = calls;
  report(group, "store calls in init", calls_at_start);
  report(group, "TCP connections after an allreduce", count_connections());

  std::vector<std::optional<gradsync::ProcessGroup>> splits(argc > 2 ? std::stoul(argv[2]) : 0);
  for (auto& part : splits) part = group.split(0);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(4s);
  report(group, "percent of a core while idle", 25.0 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC);
  report(group, "threads",
         static_cast<double>(std::distance(std::filesystem::directory_iterator("/proc/self/task"), {})));
  report(group, "store calls after init", calls - calls_at_start);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
