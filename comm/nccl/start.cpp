// Starting an NCCL group from a store, or from the caller's communicator.
#include <gradsync/nccl.hpp>

#include <charconv>
#include <numeric>
#include <random>

#include "comm/hash.hpp"
#include "comm/nccl/nccl_backend.hpp"
#include "comm/refuse.hpp"

namespace gradsync {
namespace detail::nccl {
namespace {

// A store may hold the keys of an earlier group, and joining with its id would hang. So rank r writes a fresh nonce to
// `hello-r`; rank 0 answers in `id-r` with that nonce and the id; and rank r replaces its hello with that id.

std::string hello_key(int rank) { return fmt::format("gradsync-hello-{}", rank); }
std::string id_key(int rank) { return fmt::format("gradsync-id-{}", rank); }

void hand_out_id(const Store& store, const ncclUniqueId& id, int size, const Wait& wait) {
  std::string hex;
  for (const char byte : id.internal) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));

  std::vector<std::string> answered(static_cast<std::size_t>(size));
  std::vector<int> missing(answered.size() - 1);
  std::iota(missing.begin(), missing.end(), 1);
  const bool in_time = wait.until([&] {
    std::erase_if(missing, [&](int rank) {
      const std::string hello = store.get(hello_key(rank)).value_or("");
      std::string& last = answered[static_cast<std::size_t>(rank)];
      // An id in place of a nonce is an old group's, unless it answers us.
      if (hello != last && hello != hex) store.set(id_key(rank), (last = hello) + hex);
      return hello == hex;
    });
    return missing.empty();
  });
  if (!in_time) wait.time_out_waiting_for(missing);
}

ncclUniqueId ask_for_id(const Store& store, int rank, const Wait& wait) {
  std::random_device random;
  const std::string nonce = fmt::format("{:08x}{:08x}-", random(), random());
  store.set(hello_key(rank), nonce);
  ncclUniqueId id{};
  std::string answer;
  const bool in_time = wait.until([&] {
    answer = store.get(id_key(rank)).value_or("");
    return answer.starts_with(nonce) && answer.size() == nonce.size() + (2 * sizeof(id.internal));
  });
  if (!in_time) wait.time_out_waiting_for({0});

  const std::string hex = answer.substr(nonce.size());
  for (std::size_t i = 0; i < sizeof(id.internal); ++i) {
    unsigned char byte = 0;
    std::from_chars(&hex[2 * i], &hex[(2 * i) + 2], byte, 16);
    id.internal[i] = static_cast<char>(byte);
  }
  store.set(hello_key(rank), hex);
  return id;
}

/// The store's functions are the caller's, and may never return.
void use_store(const Context& context, const std::function<void(const Wait&)>& call) {
  const Wait wait = context.wait({"start-up"});
  const auto body = [call, failure = context.failure, timeout = context.timeout] {
    call(Wait(*failure, timeout, {"start-up"}));
  };
  if (!context.or_fail([&] { return run_until(wait.deadline() + kGrace, body); }))
    wait.time_out("a call to the store has not returned");
}

}  // namespace

ProcessGroup make_group(const Store& store, int rank, int size, const NcclOptions& options, const Tuning& tuning) {
  if (!store.set || !store.get) refuse("make_nccl_group: the store needs both `set` and `get`");
  const Context context = make_context("make_nccl_group", rank, size, options);
  const auto id = std::make_shared<ncclUniqueId>();
  use_store(context, [=](const Wait& wait) {
    if (rank == 0) return check(ncclGetUniqueId(id.get()), "ncclGetUniqueId");
    *id = ask_for_id(store, rank, wait);
  });
  // Rank 0 is on the side channel before it hands out the id, so that it can tell the others who never came.
  const std::string prefix = fmt::format("gradsync-{:016x}", hash_text({id->internal, sizeof(id->internal)}));
  const auto connect = [&](const Context& monitored) {
    if (rank == 0) use_store(monitored, [=](const Wait& wait) { hand_out_id(store, *id, size, wait); });
    return Communicator::join(*id, monitored, options);
  };
  return start_group(context, make_store_channel(store, prefix, rank, size), connect, tuning);
}

}  // namespace detail::nccl

ProcessGroup make_nccl_group(const Store& store, int rank, int size, const NcclOptions& options) {
  return detail::nccl::make_group(store, rank, size, options, {});
}

ProcessGroup make_nccl_group_from(ncclComm* communicator, const NcclOptions& options) {
  using namespace detail::nccl;
  constexpr const char* kCall = "make_nccl_group_from";
  if (communicator == nullptr) detail::refuse("{}: the communicator is null", kCall);
  int device = -1;
  if (const ncclResult_t status = ncclCommCuDevice(communicator, &device); status != ncclSuccess) {
    detail::refuse("{}: the communicator is not ready ({})", kCall, ncclGetErrorString(status));
  }
  const auto borrowed = Communicator::borrow(communicator, options);
  const detail::Context context = make_context(kCall, borrowed->rank(), borrowed->size(), options);
  if (device != options.device) {
    detail::refuse("{}: the communicator is on CUDA device {}, not {}", kCall, device, options.device);
  }
  const auto connect = [&](const detail::Context& monitored) {
    return borrowed->split(0, context.rank, monitored, {"start-up"});
  };
  return start_group(context, nullptr, connect, {});
}

}  // namespace gradsync
