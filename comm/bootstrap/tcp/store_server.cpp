#include "comm/bootstrap/tcp/store_server.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <system_error>

#include <gradsync/store.hpp>

#include "comm/base/reject.hpp"
#include "comm/bootstrap/tcp/event_loop.hpp"
#include "comm/bootstrap/tcp/store_client.hpp"

namespace gradsync {
namespace detail::tcp {
namespace {

class Server {
 public:
  Server(const Address& address, const Job& job)
      : protocol_(job),
        loop_(address, {.frame_bytes = kMostRequestBytes, .queued_bytes = 4 * kMostRequestBytes},
              {.accepted = [this](EventLoop::Id id) { loop_.send(id, std::string(kStoreBanner)); },
               .received = [this](EventLoop::Id id, const std::string& request) { answer(id, request); },
               .closed = [this](EventLoop::Id id, int /*error*/) { protocol_.disconnect(id); }}) {
    loop_.start();
  }

  [[nodiscard]] int port() const { return loop_.port(); }

 private:
  void answer(EventLoop::Id id, const std::string& request) {
    StoreProtocol::Reply reply = protocol_.answer(id, request);
    loop_.send(id, std::move(reply.frame));
    reply.welcome ? loop_.admit(id) : loop_.hang_up(id);
  }

  StoreProtocol protocol_;
  EventLoop loop_;
};

/// Every rank is connected during the rendezvous, and the usual soft limit is 1024 descriptors.
void allow_descriptors_for(int ranks) {
  rlimit limit{};
  const rlim_t needed = static_cast<rlim_t>(ranks) + 768;
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || ranks < 256 || limit.rlim_cur >= needed) return;
  limit.rlim_cur = needed;
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0)
    throw std::runtime_error(fmt::format("{} ranks need more open files than `ulimit -Hn` allows", ranks));
}

std::string explain_listen_error(const std::system_error& error, const Address& address, const Address& numeric) {
  if (error.code() == std::errc::address_not_available)
    return fmt::format("{} is not an address of this host", numeric.host);
  if (error.code() != std::errc::address_in_use) return error.code().message();
  return fmt::format("port {} is in use by {}; choose another port", address.port,
                     answers_as_store(numeric) ? "another job of gradsync" : "another program");
}

}  // namespace

RunningServer serve_store(const Address& address, const Job& job) try {
  if (job.token.size() > kMostTokenBytes)
    throw std::runtime_error(fmt::format("the token is longer than {} bytes", kMostTokenBytes));
  allow_descriptors_for(job.size);
  const Address numeric{resolve(address.host).front(), address.port};
  try {
    const std::shared_ptr<Server> server(new Server(numeric, job), [owner = getpid()](Server* made) {
      if (getpid() == owner) delete made;
    });
    return {server, server->port()};
  } catch (const std::system_error& error) {
    throw std::runtime_error(explain_listen_error(error, address, numeric));
  }
} catch (const std::runtime_error& error) {
  throw std::runtime_error(fmt::format("cannot serve the store at {}: {}", address.text(), error.what()));
}

}  // namespace detail::tcp

StoreServer::StoreServer(const StoreServerOptions& options) {
  if (options.size < 1) detail::reject("StoreServer: the world size is {}", options.size);
  if (options.port < 0 || options.port > 65535) detail::reject("StoreServer: there is no port {}", options.port);
  try {
    auto server = detail::tcp::serve_store({options.host, options.port}, {options.size, "", options.token});
    running_ = std::move(server.owner);
    port_ = server.port;
  } catch (const std::runtime_error& error) {
    throw UsageError(error.what());
  }
}

}  // namespace gradsync
