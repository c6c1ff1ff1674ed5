#include "tools/cli/bench/context.hpp"

#include <unistd.h>

#include <cstdlib>
#include <set>

namespace gradsync::cli {
namespace {

std::unique_ptr<Vendor> make_vendor([[maybe_unused]] const ProcessGroup& group, [[maybe_unused]] const Memory& memory) {
#if GRADSYNC_HAS_NCCL
  if (group.backend() == "nccl") return make_nccl_vendor(group, memory);
#endif
#if GRADSYNC_HAS_MPI
  if (group.backend() == "mpi") return make_mpi_vendor();
#endif
  return nullptr;
}

}  // namespace

BenchContext::BenchContext(const BenchOptions& bench_options, const ProcessGroup& process_group)
    : options(bench_options),
      group(process_group),
      watch(exit_on_timeout("a call that is being timed", options.timeout)),
      memory(group.device()),
      stream(group.device(), memory.stream()),
      pattern(memory, group.size()),
      vendor(make_vendor(group, memory)),
      table(options, group, count_hosts()) {}

std::vector<double> BenchContext::combine(std::vector<double> values, ReduceOp op) {
  const std::size_t size_bytes = values.size() * sizeof(double);
  const auto device_buffer = memory.allocate(size_bytes);
  memory.copy(device_buffer.get(), values.data(), size_bytes);
  group.allreduce(Buffer{device_buffer.get(), values.size(), DType::f64, group.device()}, {.op = op}).synchronize();
  memory.copy(values.data(), device_buffer.get(), size_bytes);
  memory.wait();
  watch.note_progress();
  return values;
}

int BenchContext::count_hosts() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const char* id = std::getenv("GRADSYNC_HOST_ID");
  const std::size_t hash = std::hash<std::string>()(fmt::format("{} {}", name.data(), id == nullptr ? "" : id));
  std::vector<double> hosts(static_cast<std::size_t>(group.size()));
  hosts[static_cast<std::size_t>(group.rank())] = static_cast<double>(hash >> 12);
  hosts = combine(hosts, ReduceOp::max);
  return static_cast<int>(std::set(hosts.begin(), hosts.end()).size());
}

std::vector<Runs> BenchContext::alternate(const std::vector<TimedLoop>& loops) {
  std::vector<Runs> runs(loops.size());
  // A barrier separates the loops, because NCCL may deadlock if two communicators are busy at once.
  const auto run_loop = [&](const TimedLoop& loop, std::size_t iterations) {
    group.barrier();
    watch.note_progress();
    return loop(iterations);
  };
  for (const TimedLoop& loop : loops) {
    if (loop) run_loop(loop, options.warmup_iterations);
  }
  for (std::size_t run = 0; run < options.runs; ++run) {
    for (std::size_t i = 0; i < loops.size(); ++i) {
      if (!loops[i]) continue;
      runs[i].push_back(run_loop(loops[i], options.iterations) / static_cast<double>(options.iterations));
    }
  }
  for (Runs& own : runs) {
    if (!own.empty()) own = combine(own, ReduceOp::max);
  }
  return runs;
}

std::uint64_t BenchContext::total(std::uint64_t own) {
  return static_cast<std::uint64_t>(combine({static_cast<double>(own)}, ReduceOp::sum)[0]);
}

void BenchContext::require_correct_peer(std::uint64_t own_wrong, std::string_view peer) {
  if (const std::uint64_t wrong = total(own_wrong); wrong > 0) {
    throw std::runtime_error(fmt::format("{}, without gradsync, gave {} wrong elements", peer, wrong));
  }
}

}  // namespace gradsync::cli
