// Starting an NCCL group from a store, from a side channel, or from the caller's communicator.
#include "comm/nccl/start.hpp"

#include <charconv>

#include "comm/base/hash.hpp"
#include "comm/base/reject.hpp"
#include "comm/bootstrap/store_rendezvous.hpp"
#include "comm/nccl/nccl_backend.hpp"

namespace gradsync {
namespace detail::nccl {
namespace {

std::string to_hex(const ncclUniqueId& id) {
  std::string hex;
  for (const char byte : id.internal) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return hex;
}

ncclUniqueId from_hex(const std::string& hex) {
  ncclUniqueId id{};
  if (hex.size() != 2 * sizeof(id.internal)) throw std::runtime_error("the store has changed the length of a value");
  for (std::size_t i = 0; i < sizeof(id.internal); ++i) {
    unsigned char byte = 0;
    std::from_chars(&hex[2 * i], &hex[(2 * i) + 2], byte, 16);
    id.internal[i] = static_cast<char>(byte);
  }
  return id;
}

ncclUniqueId make_id(const Context& context) {
  const auto id = std::make_shared<ncclUniqueId>();
  const Wait wait = context.wait({"start-up"});
  if (!wait.run([id] { check(api().ncclGetUniqueId(id.get()), "ncclGetUniqueId"); }))
    wait.time_out("ncclGetUniqueId has not returned on rank 0", {0});
  return *id;
}

}  // namespace

ProcessGroup make_group(const Context& context, std::unique_ptr<LinkChannel> channel, const NcclOptions& options) {
  const auto connect = [&options, ranks = channel.get()](const Context& monitored) {
    const std::string own = monitored.rank == 0 ? to_hex(make_id(monitored)) : "";
    return Communicator::join(from_hex(ranks->allgather(own, monitored.wait({"start-up"}))[0]), monitored, options);
  };
  return start_group(context, std::move(channel), connect, {});
}

}  // namespace detail::nccl

ProcessGroup make_nccl_group(const Store& store, int rank, int size, const NcclOptions& options) {
  using namespace detail;
  using namespace detail::nccl;
  if (!store.set || !store.get) reject("make_nccl_group: the store needs both `set` and `get`");
  const Context context = make_context("make_nccl_group", rank, size, options);
  const ncclUniqueId id =
      context.or_fail([&] { return rank == 0 ? make_id(context) : from_hex(receive_id(store, context)); });
  // The side channel's keys derive from the id, so a rank that has the id can be told which ranks never arrived.
  const std::string prefix = fmt::format("gradsync-{:016x}", hash_text({id.internal, sizeof(id.internal)}));
  const auto connect = [&](const Context& monitored) {
    wait_for_all_ranks(store, monitored, to_hex(id));
    return Communicator::join(id, monitored, options);
  };
  return start_group(context, make_store_channel(store, prefix, rank, size), connect, {});
}

ProcessGroup make_nccl_group_from(ncclComm* communicator, const NcclOptions& options) {
  using namespace detail::nccl;
  constexpr const char* kCall = "make_nccl_group_from";
  if (communicator == nullptr) detail::reject("{}: the communicator is null", kCall);
  require_callers_library(kCall);
  int device = -1;
  if (const ncclResult_t status = api().ncclCommCuDevice(communicator, &device); status != ncclSuccess) {
    detail::reject("{}: the communicator is not ready ({})", kCall, api().ncclGetErrorString(status));
  }
  const auto borrowed = Communicator::borrow(communicator, options);
  const detail::Context context = make_context(kCall, borrowed->rank(), borrowed->size(), options);
  if (device != options.device) {
    detail::reject("{}: the communicator is on CUDA device {}, not {}", kCall, device, options.device);
  }
  const auto connect = [&](const detail::Context& monitored) {
    return borrowed->split(0, context.rank, monitored, {"start-up"});
  };
  return start_group(context, nullptr, connect, {});
}

}  // namespace gradsync
