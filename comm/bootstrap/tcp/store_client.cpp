#include "comm/bootstrap/tcp/store_client.hpp"

#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "comm/base/per_process.hpp"
#include "comm/base/rank_tree.hpp"
#include "comm/bootstrap/tcp/blocking_socket.hpp"

namespace gradsync::detail::tcp {
namespace {

using namespace std::chrono_literals;

template <class Number>
std::string bytes_of_number(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

template <class Length>
std::string with_length(std::string_view text) {
  return bytes_of_number(static_cast<Length>(text.size())).append(text);
}

template <class Length>
std::string read_with_length(BlockingSocket& socket, std::size_t most_bytes, Clock::time_point deadline) {
  Length length = 0;
  std::memcpy(&length, socket.read(sizeof(length), deadline).data(), sizeof(length));
  if (length > most_bytes) throw std::system_error(EPROTO, std::generic_category());
  return socket.read(length, deadline);
}

bool greets_as_store(BlockingSocket& socket, Clock::time_point deadline) try {
  return read_with_length<std::uint32_t>(socket, kStoreBanner.size(), deadline) == kStoreBanner;
} catch (const std::system_error&) {
  return false;
}

class Refused : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class StoreConnection {
 public:
  virtual ~StoreConnection() = default;
  virtual void set(const std::string& key, const std::string& value, Clock::time_point deadline) = 0;
  virtual std::optional<std::string> get(const std::string& key, Clock::time_point deadline) = 0;
  virtual std::string set_if_absent(const std::string& /*key*/, const std::string& /*value*/,
                                    Clock::time_point /*deadline*/) {
    throw std::runtime_error("this store has no compare-and-set");
  }
};

/// The secrets that servers have given this process, with which it may join them again for another group.
struct GivenSecrets {
  std::mutex mutex;
  std::map<std::pair<std::string, int>, std::string> by_address_and_rank;

  static GivenSecrets& get() {
    if (const auto known = PerProcess<GivenSecrets>::get()) return *known;
    const auto made = PerProcess<GivenSecrets>::get_or_make();
    keep_forever(made);
    return *made;
  }
};

class OwnConnection final : public StoreConnection {
 public:
  OwnConnection(const Address& address, const Job& job, int rank, Clock::time_point deadline)
      : socket_(address, deadline) {
    if (!greets_as_store(socket_, deadline))
      throw std::runtime_error("another program is listening on that port, and does not answer as gradsync's store");
    GivenSecrets& secrets = GivenSecrets::get();
    std::unique_lock lock(secrets.mutex);
    std::string& given = secrets.by_address_and_rank[{address.text(), rank}];
    const std::string request =
        fmt::format("join {} {} {} {}", rank, job.size, job.label(), job.token.empty() ? given : job.token);
    lock.unlock();
    const std::string secret = ask(request, deadline).value_or("");
    lock.lock();
    if (job.token.empty()) given = secret;
  }

  void set(const std::string& key, const std::string& value, Clock::time_point deadline) override {
    ask(fmt::format("set {} {}", key, value), deadline);
  }
  std::optional<std::string> get(const std::string& key, Clock::time_point deadline) override {
    return ask("get " + key, deadline);
  }
  std::string set_if_absent(const std::string& key, const std::string& value, Clock::time_point deadline) override {
    return ask(fmt::format("put {} {}", key, value), deadline).value_or("");
  }

 private:
  std::optional<std::string> ask(const std::string& request, Clock::time_point deadline) {
    socket_.write(with_length<std::uint32_t>(request), deadline);
    std::string reply = read_with_length<std::uint32_t>(socket_, kMostRequestBytes, deadline);
    if (reply.starts_with("no ")) throw Refused(reply.substr(3));
    return reply.starts_with("ok") ? std::optional(reply.erase(0, 3)) : std::nullopt;
  }

  BlockingSocket socket_;
};

/// Speaks the protocol of c10d's TCPStore, as of PyTorch 2.3 and later. A request is one byte that names it, and then
/// its strings, each after a 64-bit length.
class TorchConnection final : public StoreConnection {
 public:
  TorchConnection(const Address& address, Clock::time_point deadline) : socket_(address, deadline) {
    socket_.write(kValidate + bytes_of_number(kMagicNumber), deadline);
    exists("gradsync", deadline);
  }

  void set(const std::string& key, const std::string& value, Clock::time_point deadline) override {
    socket_.write(kSet + key_bytes(key) + with_length<std::uint64_t>(value), deadline);
  }

  // The server would drop a client that asks for a key that it lacks.
  std::optional<std::string> get(const std::string& key, Clock::time_point deadline) override {
    if (!exists(key, deadline)) return std::nullopt;
    socket_.write(kGet + key_bytes(key), deadline);
    return read_with_length<std::uint64_t>(socket_, kMostValueBytes, deadline);
  }

 private:
  static constexpr char kValidate = 0;
  static constexpr char kSet = 1;
  static constexpr char kGet = 3;
  static constexpr char kCheck = 5;
  static constexpr std::uint32_t kMagicNumber = 0x3C85F7CE;

  static std::string key_bytes(const std::string& key) { return with_length<std::uint64_t>("/" + key); }

  bool exists(const std::string& key, Clock::time_point deadline) {
    socket_.write(kCheck + bytes_of_number(std::uint64_t{1}) + key_bytes(key), deadline);
    const char reply = socket_.read(1, deadline)[0];
    if (reply != 0 && reply != 1) throw std::runtime_error("what listens on that port is not PyTorch's store");
    return reply == 0;
  }

  BlockingSocket socket_;
};

/// Connects, and turns the errors of the connection into the group's failure.
class StoreClient {
 public:
  StoreClient(Address address, ServedBy server, Job job, Context context)
      : address_(std::move(address)), server_(server), job_(std::move(job)), context_(std::move(context)) {}

  void connect() {
    const Wait& wait = start_up_;
    // The job before this one may still be ending, so even a refusal is not final at first.
    constexpr auto kPatience = 5s;
    const auto began = Clock::now();
    std::optional<std::string> refusal;
    for (bool warned = false;;
         std::this_thread::sleep_for(std::min<Clock::duration>((Clock::now() - began) / 4, 500ms))) {
      const auto problem = try_to_connect(std::min(wait.deadline(), Clock::now() + kPatience + (Clock::now() - began)));
      if (!problem) return;
      const bool overdue = Clock::now() >= wait.deadline();
      const bool waited = Clock::now() >= began + kPatience;
      // An attempt that the deadline has cut short says less than the refusal before it.
      if (problem->unrecoverable || !overdue)
        refusal = problem->unrecoverable ? std::optional(problem->cause) : std::nullopt;
      if (refusal && (overdue || waited)) wait.fail(*refusal);
      if (overdue) wait.time_out_with(*problem);
      // A launcher that no other has followed by now has died, and its job with it.
      if (was_lost_ && server_ == ServedBy::launcher && Clock::now() >= began + 2 * kPatience)
        wait.fail(fmt::format("rank {} lost {}, and no other launcher has taken its place", context_.rank, describe()));
      if (waited && !std::exchange(warned, true)) context_.log.warn("start-up is still trying: {}", problem->cause);
    }
  }

  void set(const std::string& key, const std::string& value) {
    const std::lock_guard lock(mutex_);
    use([&](auto deadline) { connection_->set(key, value, deadline); });
    if (++writes_ == 1) first_write_ = {key, value};
  }

  std::optional<std::string> get(const std::string& key) {
    const std::lock_guard lock(mutex_);
    return use([&](auto deadline) { return connection_->get(key, deadline); });
  }

  std::string set_if_absent(const std::string& key, const std::string& value) {
    const std::lock_guard lock(mutex_);
    // Another server would not know what this one has decided, so there is no connecting again from here on.
    writes_ += 2;
    return use([&](auto deadline) { return connection_->set_if_absent(key, value, deadline); });
  }

 private:
  // A rank writes once to say that it is here, and again when it has been answered. Until then the server may be that
  // of the previous program, whose rank 0 or launcher has not ended yet. So a rank that loses it connects again, and
  // says so again.
  template <class Call>
  std::invoke_result_t<Call, Clock::time_point> use(Call call) {
    for (bool reconnected = false;; reconnected = true) {
      const Wait wait = context_.wait({"start-up"});
      try {
        if (reconnected && writes_ == 1) connection_->set(first_write_.first, first_write_.second, wait.deadline());
        return call(wait.deadline());
      } catch (const std::runtime_error& error) {
        context_.failure->check();
        if (reconnected || writes_ > 1 || server_ == ServedBy::torchrun || context_.rank == 0)
          wait.fail(fmt::format("rank {} lost {} ({})", context_.rank, describe(), error.what()), server_rank());
      }
      was_lost_ = true;
      connect();
    }
  }

  [[nodiscard]] std::string describe() const {
    static constexpr std::array kOwners{"the store that rank 0 serves", "the launcher's store", "torchrun's store"};
    return fmt::format("{} at {}", kOwners.at(static_cast<std::size_t>(server_)), address_.text());
  }

  /// Rank 0 may have timed out on this rank's parent, and ended before this rank could read that.
  [[nodiscard]] std::vector<int> server_rank() const {
    const bool may_have_given_up = was_lost_ && RankTree(context_.size).ancestor(context_.rank) != 0;
    return server_ == ServedBy::rank_0 && !may_have_given_up ? std::vector{0} : std::vector<int>();
  }

  std::optional<Finding> try_to_connect(Clock::time_point deadline) {
    const auto unreachable = [&](std::string_view why) {
      return fmt::format("rank {} cannot reach {}: {}", context_.rank, describe(), why);
    };
    try {
      if (server_ == ServedBy::torchrun) {
        connection_ = std::make_unique<TorchConnection>(address_, deadline);
      } else {
        connection_ = std::make_unique<OwnConnection>(address_, job_, context_.rank, deadline);
      }
      return std::nullopt;
    } catch (const Refused& refusal) {
      return Finding{
          fmt::format("the store at {} refused rank {}: {}", address_.text(), context_.rank, refusal.what()), {}, true};
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::connection_refused)
        return Finding{unreachable(error.code().message() + ", so the address is wrong or a firewall is in the way")};
      return Finding{unreachable("nothing listens there, so it has not started, has ended, or has another address"),
                     server_rank()};
    } catch (const std::runtime_error& error) {
      return Finding{unreachable(error.what())};
    }
  }

  Address address_;
  ServedBy server_;
  Job job_;
  Context context_;
  Wait start_up_ = context_.wait({"start-up"});
  std::mutex mutex_;
  std::unique_ptr<StoreConnection> connection_;
  int writes_ = 0;
  std::pair<std::string, std::string> first_write_;
  bool was_lost_ = false;
};

}  // namespace

Store connect_to_store(const Address& address, ServedBy server, const Job& job, const Context& context) {
  const auto client = std::make_shared<StoreClient>(address, server, job, context);
  const Wait wait = context.wait({"start-up"});
  // Resolving a name can block past the deadline, so this runs on a thread that can be abandoned.
  if (!run_until(wait.deadline() + kGrace, [client] { client->connect(); }))
    wait.time_out_with({fmt::format("the name \"{}\" has not resolved", address.host)});
  return {.set = [client](const std::string& key, const std::string& value) { client->set(key, value); },
          .get = [client](const std::string& key) { return client->get(key); },
          .set_if_absent = [client](const std::string& key,
                                    const std::string& value) { return client->set_if_absent(key, value); }};
}

bool answers_as_store(const Address& address) try {
  const auto deadline = Clock::now() + 1s;
  BlockingSocket socket(address, deadline);
  return greets_as_store(socket, deadline);
} catch (const std::runtime_error&) {
  return false;
}

}  // namespace gradsync::detail::tcp
