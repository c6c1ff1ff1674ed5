// `Core` is the state behind an `rpc::Agent`: it owns a client, a server and termination detection, which share one
// transport. A thread that makes a call or finishes a handler sends the packet itself. The *progress thread* does all
// receiving, and sends the packets that had to wait. It never runs a handler, so user code cannot delay a timeout.
#pragma once

#include <atomic>
#include <future>
#include <thread>

#include "comm/rpc/termination.hpp"

namespace gradsync::detail::remote {

class Core : public std::enable_shared_from_this<Core> {
 public:
  /// Creates the core and starts its progress thread, which keeps the core alive until shutdown.
  static std::shared_ptr<Core> open(std::unique_ptr<Transport> transport, Settings settings);
  Core(std::unique_ptr<Transport> transport, Settings settings)
      : settings_(std::move(settings)), transport_(std::move(transport)) {}

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] int rank() const { return settings_.rank; }
  [[nodiscard]] std::string name(int worker) const { return settings_.name(worker); }
  DeviceContexts& devices() { return devices_; }
  Marshaller& marshaller() { return marshaller_; }
  Server& server() { return server_; }
  Client& client() { return client_; }

  void shut_down(std::optional<Timeout> timeout = {});
  /// Shuts down and logs any error. During stack unwinding it closes without waiting for the other workers.
  void shut_down_quietly() noexcept;

 private:
  void make_progress();
  /// Sends and receives what it can without blocking, and returns whether a packet has arrived.
  bool poll();
  void close();

  const Settings settings_;
  const std::unique_ptr<Transport> transport_;
  DeviceContexts devices_{settings_.timeout};
  Marshaller marshaller_{settings_, devices_};
  const std::shared_ptr<Outbox> outbox_ = std::make_shared<Outbox>(*transport_);
  Server server_{settings_, devices_, marshaller_, *outbox_};
  Client client_{settings_, marshaller_, *outbox_, server_};
  TerminationDetector termination_{settings_, *outbox_, client_, server_};

  /// While this is held, `Clock` and thus the deadlines exclude any time for which the process is suspended.
  std::shared_ptr<const void> stop_watcher_;
  std::atomic<bool> ending_ = false;
  std::atomic<bool> stopping_ = false;
  std::promise<void> stopped_;
  std::future<void> has_stopped_ = stopped_.get_future();
  std::thread progress_;
};

struct Access {
  static rpc::Agent agent(std::shared_ptr<Core> core) { return rpc::Agent(std::move(core)); }
  static std::shared_ptr<Core> core(const rpc::Agent& agent) { return agent.core().shared_from_this(); }
};

}  // namespace gradsync::detail::remote
