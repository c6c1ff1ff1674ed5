#include "tools/cli/bench/context.hpp"

#include <unistd.h>

#include <cstdlib>
#include <set>

namespace gradsync::cli {
namespace {

std::unique_ptr<Vendor> make_vendor([[maybe_unused]] const ProcessGroup& group, [[maybe_unused]] const Memory& memory) {
#if GRADSYNC_HAS_MPI && GRADSYNC_HAS_NCCL
  return group.backend() == "nccl" ? make_nccl_vendor(group, memory) : make_mpi_vendor();
#elif GRADSYNC_HAS_MPI
  return make_mpi_vendor();
#else
  return make_nccl_vendor(group, memory);
#endif
}

}  // namespace

Rig::Rig(const BenchOptions& bench_options, const ProcessGroup& ranks)
    : options(bench_options),
      group(ranks),
      watch(watch_over("a call that is being timed", options.timeout)),
      memory(group.device()),
      stream(group.device(), memory.stream()),
      pattern(memory, group.size()),
      vendor(make_vendor(group, memory)),
      table(options, group, count_hosts()) {}

std::vector<double> Rig::combine(std::vector<double> values, ReduceOp op) {
  const std::size_t size_bytes = values.size() * sizeof(double);
  const auto mail = memory.allocate(size_bytes);
  memory.copy(mail.get(), values.data(), size_bytes);
  group.allreduce(Buffer{mail.get(), values.size(), DType::f64, group.device()}, {.op = op}).synchronize();
  memory.copy(values.data(), mail.get(), size_bytes);
  memory.wait();
  watch.note_progress();
  return values;
}

int Rig::count_hosts() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const char* id = std::getenv("GRADSYNC_HOST_ID");
  const std::size_t hash = std::hash<std::string>()(fmt::format("{} {}", name.data(), id == nullptr ? "" : id));
  std::vector<double> hosts(static_cast<std::size_t>(group.size()));
  hosts[static_cast<std::size_t>(group.rank())] = static_cast<double>(hash >> 12);
  hosts = combine(hosts, ReduceOp::max);
  return static_cast<int>(std::set(hosts.begin(), hosts.end()).size());
}

std::vector<Runs> Rig::alternate(const std::vector<Contender>& contenders) {
  std::vector<Runs> runs(contenders.size());
  // A barrier before each, because NCCL may deadlock if two communicators are busy at once.
  const auto give_turn = [&](const Contender& contender, std::size_t iterations) {
    group.barrier();
    watch.note_progress();
    return contender(iterations);
  };
  for (const Contender& contender : contenders) {
    if (contender) give_turn(contender, options.warmup_iterations);
  }
  for (std::size_t run = 0; run < options.runs; ++run) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      if (!contenders[i]) continue;
      runs[i].push_back(give_turn(contenders[i], options.iterations) / static_cast<double>(options.iterations));
    }
  }
  for (Runs& own : runs) {
    if (!own.empty()) own = combine(own, ReduceOp::max);
  }
  return runs;
}

std::uint64_t Rig::total(std::uint64_t own) {
  return static_cast<std::uint64_t>(combine({static_cast<double>(own)}, ReduceOp::sum)[0]);
}

void Rig::require_right(std::uint64_t own_wrong, std::string_view peer) {
  if (const std::uint64_t wrong = total(own_wrong); wrong > 0) {
    throw std::runtime_error(fmt::format("{}, without gradsync, gave {} wrong elements", peer, wrong));
  }
}

}  // namespace gradsync::cli
