// Starts an agent from an MPI communicator.
#include <algorithm>
#include <array>
#include <map>

#include <gradsync/rpc_mpi.hpp>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/rendezvous.hpp"
#include "comm/health/context.hpp"
#include "comm/rpc/core.hpp"
#include "comm/rpc/mpi_transport.hpp"

namespace gradsync {
namespace detail::remote {
namespace {

/// What the workers tell each other at start-up.
struct WorkerInfo {
  int protocol = kProtocol;
  std::array<char, rpc::kMostNameBytes + 1> name{};
};

struct InfoExchange {
  MPI_Comm communicator = MPI_COMM_NULL;
  std::vector<WorkerInfo> infos;
};

std::shared_ptr<InfoExchange> exchange_infos(MPI_Comm parent, const Context& context, const std::string& name) {
  WorkerInfo own;
  std::ranges::copy(name, own.name.begin());
  auto exchange = std::make_shared<InfoExchange>();
  exchange->infos.resize(static_cast<std::size_t>(context.size));
  mpi::rendezvous(parent, context.wait({"start-up"}));
  const Wait wait = context.wait({"start-up"});
  const bool in_time = mpi::run_collective(parent, wait, [=] {
    mpi::check(MPI_Comm_split(parent, 0, 0, &exchange->communicator), "MPI_Comm_split");
    mpi::check(MPI_Comm_set_errhandler(exchange->communicator, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    mpi::check(
        MPI_Allgather(&own, sizeof own, MPI_BYTE, exchange->infos.data(), sizeof own, MPI_BYTE, exchange->communicator),
        "MPI_Allgather");
  });
  if (!in_time) mpi::time_out_with_roll_call(parent, wait);
  return exchange;
}

std::vector<std::string> names_from(const std::vector<WorkerInfo>& infos) {
  std::vector<std::string> names;
  std::map<std::string, int> rank_by_name;
  for (int rank = 0; const WorkerInfo& info : infos) {
    if (info.protocol != infos[0].protocol) {
      throw GroupError(fmt::format("rank {} runs another version of gradsync than rank 0", rank), {rank});
    }
    const std::string& name = names.emplace_back(info.name.data());
    if (const auto [first, fresh] = rank_by_name.emplace(name, rank); !fresh && !name.empty()) {
      throw GroupError(fmt::format("rank {} and rank {} are both named {:?}", first->second, rank, name),
                       {first->second, rank});
    }
    ++rank;
  }
  return names;
}

}  // namespace
}  // namespace detail::remote

rpc::Agent rpc::make_agent(MPI_Comm communicator, const AgentOptions& options) {
  using namespace detail;
  const mpi::Place place = mpi::place_in(communicator, "make_agent");
  mpi::require_thread_multiple("make_agent");
  if (options.threads < 1) reject("make_agent: `threads` must be at least 1, not {}", options.threads);
  if (options.name.size() > kMostNameBytes) reject("make_agent: the name is longer than {} bytes", kMostNameBytes);
  if (options.max_in_flight_bytes == 0) reject("make_agent: `max_in_flight_bytes` must be at least 1");
  const Context context = Context::make(place.rank, place.size, Device::host(), options.timeout, {});
  const auto exchange = context.or_fail([&] { return remote::exchange_infos(communicator, context, options.name); });
  std::vector<std::string> names = remote::names_from(exchange->infos);
  const auto opened = std::make_shared<std::weak_ptr<remote::Core>>();
  auto transport = remote::make_mpi_transport(exchange->communicator, place.size, [opened] {
    if (const auto core = opened->lock()) core->shut_down_quietly();
  });
  const auto core = remote::Core::open(std::move(transport), {place.rank, std::move(names), context.timeout,
                                                              options.threads, options.max_in_flight_bytes});
  *opened = core;
  return remote::Access::agent(core);
}

}  // namespace gradsync
