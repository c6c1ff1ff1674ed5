#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <gradsync/config.hpp>

namespace gradsync {

/// A key-value store for the rendezvous, which all ranks can reach. Keys and values are ASCII, of up to 64 KiB. Entries
/// from an earlier group do no harm, but groups that start at the same time need a store each.
///
/// Several of the library's threads may call the functions at once, for as long as the group lives, so they must own
/// what they use. An exception from them fails the rendezvous; later it only costs the group its side channel.
struct Store {
  /// Creates or replaces the value of `key`.
  std::function<void(const std::string& key, const std::string& value)> set{};
  /// Returns the latest value of `key`, or nothing if there is none yet.
  std::function<std::optional<std::string>(const std::string& key)> get{};
  /// Only an `ElasticJob` needs this. It sets the value of `key` unless it has one, atomically, and returns the value
  /// that it has then. It is a compare-and-set against no value, like a transaction of etcd or `SET NX GET` of Redis.
  std::function<std::string(const std::string& key, const std::string& value)> set_if_absent{};
};

/// Returns a store of small files in `path`, a directory that all ranks share. It is created when first needed.
GRADSYNC_API Store directory_store(const std::string& path);

/// Returns a store in this process's memory, for ranks that are threads.
GRADSYNC_API Store memory_store();

/// The options of a `StoreServer`.
struct StoreServerOptions {
  std::string host = "127.0.0.1";  ///< The name or address to listen on. No other is listened on.
  int port = 0;                    ///< The TCP port, or 0 for any free one.
  int size = 1;                    ///< The world size of the job.
  /// The secret that ranks must have in `GRADSYNC_TOKEN`. If it is empty, each rank number is admitted once.
  std::string token{};
};

/// Serves the store of one job over TCP, on a thread of its own, for a launcher. Ranks find it through
/// `GRADSYNC_STORE=tcp://HOST:PORT`. Copies are handles to one server, which stops with the last of them.
class GRADSYNC_API StoreServer {
 public:
  /// Throws `UsageError`, with the reason, if it cannot listen.
  explicit StoreServer(const StoreServerOptions& options);

  [[nodiscard]] int port() const { return port_; }  ///< Returns the port that it listens on.

 private:
  std::shared_ptr<void> running_;
  int port_ = 0;
};

}  // namespace gradsync
