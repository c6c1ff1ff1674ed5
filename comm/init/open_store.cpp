#include "comm/init/open_store.hpp"

#include <mutex>
#include <set>
#include <thread>

#include "comm/base/per_process.hpp"
#include "comm/bootstrap/tcp/store_server.hpp"

namespace gradsync::detail {
namespace {

/// The addresses at which this process serves a store.
struct ServedStores {
  std::mutex mutex;
  std::set<std::string> addresses;
};

void serve_until_exit(const StoreLocation& location) {
  const auto served = PerProcess<ServedStores>::get_or_make();
  const std::lock_guard lock(served->mutex);
  if (served->addresses.contains(location.address.text())) return;
  keep_forever(tcp::serve_store(location.address, location.job).owner);
  keep_forever(served);
  served->addresses.insert(location.address.text());
}

/// A platform may publish a new host's name a little after the host has started, so this waits for it.
std::string resolve_own_name(const std::string& host, const Wait& wait) {
  const auto give_up_at = std::min(wait.deadline(), Clock::now() + std::chrono::seconds(10));
  while (true) {
    try {
      return tcp::resolve(host).front();
    } catch (const std::runtime_error& error) {
      if (Clock::now() >= give_up_at)
        wait.fail(fmt::format("cannot serve the store: {}; check MASTER_ADDR", error.what()), {0});
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
  }
}

void serve_as_rank_0(const StoreLocation& location, const Launch& launch, const Context& context) {
  const Wait wait = context.wait({"start-up"});
  const std::string& host = location.address.host;
  const std::string numeric = resolve_own_name(host, wait);
  // Debian gives a host's own name the address 127.0.1.1.
  if (numeric != host && host != "localhost" && tcp::is_loopback(numeric) && launch.local_size != launch.size) {
    context.log.warn(
        "\"{}\" is the loopback address {} here, so ranks on other hosts cannot reach the store. If there "
        "are any, set MASTER_ADDR to this host's IP address",
        host, numeric);
  }
  try {
    serve_until_exit(location);
  } catch (const std::runtime_error& error) {
    wait.fail(fmt::format("rank 0 {} (see MASTER_ADDR and MASTER_PORT)", error.what()), {0});
  }
}

}  // namespace

Store open_store(const StoreLocation& location, const Launch& launch, const Context& context) {
  if (!location.directory.empty()) return directory_store(location.directory);
  if (location.server == tcp::ServedBy::rank_0 && context.rank == 0) serve_as_rank_0(location, launch, context);
  return tcp::connect_to_store(location.address, location.server, location.job, context);
}

}  // namespace gradsync::detail
