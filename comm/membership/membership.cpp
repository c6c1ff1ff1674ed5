#include "comm/membership/membership.hpp"

#include <thread>

#include "comm/base/reject.hpp"
#include "comm/bootstrap/tcp/secret.hpp"
#include "comm/init/init.hpp"
#include "comm/init/open_store.hpp"

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kNewcomerPeriod = 50ms;

/// An error that is the job's decision, and not the store's.
class JobError : public GroupError {
 public:
  using GroupError::GroupError;
};

}  // namespace

Membership::Membership(const InitOptions& options) : options_(options), launch_(find_place(options)) {
  if (launch_.size > kMostElasticRanks)
    reject("ElasticJob: the world size is {}, but may be at most {}", launch_.size, kMostElasticRanks);
  self_ = {.rank = read_variable("GRADSYNC_SPARE") == "1" ? -1 : launch_.rank,
           .id = tcp::make_secret().substr(0, 16),
           .tag = read_variable("GRADSYNC_PROCESS_TAG").value_or(fmt::format("rank {}", launch_.rank))};
  known_host_ = read_variable("MASTER_ADDR").value_or("");
  if (options.store.set) {
    if (!options.store.get || !options.store.set_if_absent)
      reject("ElasticJob: the store needs `set`, `get` and `set_if_absent`");
    open_store_ = [store = options.store] { return store; };
  } else if (read_variable("GRADSYNC_STORE") && launch_.launcher != "torchrun") {
    const StoreLocation location = find_store(launch_);
    if (location.directory.empty()) known_host_ = location.address.host;
    open_store_ = [this, location] {
      // The store has a context of its own, since it must outlive every group.
      return open_store(location, launch_,
                        Context::make(launch_.rank, launch_.size, {}, options_.timeout, options_.diagnostics));
    };
  } else if (launch_.size == 1) {
    open_store_ = memory_store;
  } else {
    reject(
        "ElasticJob: the store must outlive every rank. Start the job with `gradsync run`, or set GRADSYNC_STORE to a "
        "new directory that all ranks share. mpirun and torchrun cannot serve, because they end all ranks with one");
  }
}

int Membership::rank() const {
  const Member* member = epoch_.find(self_.id);
  return member == nullptr ? -1 : member->rank;
}

template <class Call>
void Membership::with_store(Call call) {
  try {
    call();
  } catch (const JobError&) {
    throw;
  } catch (const UsageError&) {
    throw;
  } catch (const std::exception& error) {
    throw GroupError(fmt::format("the job cannot go on without its store: {}", error.what()));
  }
}

void Membership::join(const MembershipRules& rules) {
  rules_ = rules;
  const bool one_host = launch_.size == 1 || launch_.local_size >= launch_.size;
  try {
    self_.host = tcp::choose_interface(one_host, known_host_).address;
    beacon_ = std::make_unique<Beacon>(self_.host, self_.id);
    self_.port = beacon_->port();
  } catch (const std::runtime_error& error) {
    throw GroupError(fmt::format("start-up failed: this process cannot listen for the others: {}", error.what()));
  }
  with_store([&] {
    ledger_ = std::make_unique<Ledger>(open_store_());
    while (auto next = ledger_->epoch(epoch_.number + 1)) epoch_ = std::move(*next);
    if (epoch_.state == Epoch::State::finished) {
      if (const Member* reporter = epoch_.find(epoch_.reason);
          reporter && reporter->tag == self_.tag && !ledger_->is_reported())
        throw JobError("the job has finished, but this process's predecessor was to report the result, and has failed");
      Log(launch_.rank, options_.diagnostics)
          .warn(
              "the job in this store has finished already, so this process plays no step. A new job needs a new store");
    } else if (epoch_.number > 0 && !epoch_.has_ended() && epoch_.fingerprint != rules.fingerprint) {
      reject("ElasticJob: this process differs from the job in its options, its Reducers or the sizes of its state");
    }
    if (!epoch_.has_ended()) ledger_->register_newcomer({self_, rules.fingerprint}, epoch_.newcomers_seen);
    follow_epochs({});
  });
}

void Membership::move_on(const Note& note) {
  beacon_->leave_ring(note.failure.message.empty() ? std::nullopt : std::optional(note.failure));
  with_store([&] {
    if (!ledger_->epoch(epoch_.number)) throw std::runtime_error("it has lost the job's records");
    follow_epochs(note);
  });
}

void Membership::follow_epochs(const Note& note) {
  for (bool is_first = true; !epoch_.has_ended(); is_first = false) {
    if (rank() >= 0) {
      if (!is_first && epoch_.state == Epoch::State::running) return;
      ledger_->write_note(epoch_.number, self_, note);
    }
    std::optional<Epoch> next;
    {
      Election election(*ledger_, *beacon_, rules_, epoch_, self_);
      for (const auto began = Clock::now(); !(next = ledger_->epoch(epoch_.number + 1));) {
        if (const auto proposal = election.poll()) {
          next = ledger_->propose(*proposal);
          break;
        }
        std::this_thread::sleep_for(std::clamp<Clock::duration>((Clock::now() - began) / 8, 1ms, 20ms));
      }
    }
    advance(std::move(*next));
  }
  if (epoch_.state == Epoch::State::stopped) throw JobError("the job has stopped: " + epoch_.reason);
}

void Membership::advance(Epoch next) {
  const bool was_member = rank() >= 0;
  epoch_ = std::move(next);
  for (const Loss& loss : epoch_.losses) {
    if (loss.member.id == self_.id && !epoch_.has_ended())
      throw JobError("the job has evicted this process and goes on: " + describe(loss));
    if (was_member) losses_.push_back(loss);
  }
}

ProcessGroup Membership::make_group() {
  InitOptions options = options_;
  options.rank = rank();
  options.size = static_cast<int>(epoch_.members.size());
  options.store = ledger_->store_for(epoch_.number);
  return init_for_epoch(options, known_host_,
                        [&](const Context& context) { beacon_->join_ring(epoch_, context.rank, context.failure); });
}

bool Membership::has_newcomer() {
  if (Clock::now() - asked_at_ < kNewcomerPeriod) return false;
  asked_at_ = Clock::now();
  try {
    return ledger_->newcomer(epoch_.newcomers_seen).has_value();
  } catch (const std::exception&) {
    // The job needs its store only to change its members, and says so then.
    return false;
  }
}

void Membership::finish(std::int64_t end) {
  Epoch last{.number = epoch_.number + 1,
             .state = Epoch::State::finished,
             .members = epoch_.members,
             .reason = self_.id,
             .step = end};
  try {
    last = ledger_->propose(last);
  } catch (const std::exception& error) {
    // All ranks have the result, and nobody can change the members without the store. So rank 0 reports.
    Log(rank(), options_.diagnostics).info("the end of the job is not recorded: {}", error.what());
    last.reason = epoch_.members[0].id;
  }
  if (last.state != Epoch::State::finished) return;
  epoch_ = std::move(last);
  beacon_->leave_ring(std::nullopt);
}

bool Membership::has_finished_first() const {
  return epoch_.state == Epoch::State::finished && epoch_.reason == self_.id;
}

void Membership::confirm_report() noexcept try {
  if (has_finished_first()) ledger_->set_reported();
} catch (...) {  // NOLINT(bugprone-empty-catch): without the store, nobody asks
}

void Membership::leave(const Note& note) noexcept try {
  if (rank() < 0 || epoch_.has_ended()) return;
  const std::string error = fmt::format("rank {} has left: {}", rank(), note.failure.message);
  // The note comes first, so that the others find the reason.
  ledger_->write_note(epoch_.number, self_, note);
  beacon_->leave_ring(Report{error, {rank()}});
  const auto leaves = [&](const Member& member) {
    return ledger_->note(epoch_.number, member).value_or(Note()).leaves;
  };
  if (std::ranges::all_of(epoch_.members, leaves)) {
    std::ignore = ledger_->propose({.number = epoch_.number + 1,
                                    .state = Epoch::State::stopped,
                                    .reason = "all of its ranks have had an error. " + error});
  }
} catch (...) {  // NOLINT(bugprone-empty-catch): without the store, the others see this process's beacon close
}

}  // namespace gradsync::detail
