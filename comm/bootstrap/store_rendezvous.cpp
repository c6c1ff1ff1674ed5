#include "comm/bootstrap/store_rendezvous.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <thread>

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kGaveUp = "gave-up";
constexpr const char* kAllHere = " all here";
constexpr char kNonceEnd = '-';

std::string hello_key(int rank) { return fmt::format("gradsync-hello-{}", rank); }
std::string id_key(int rank) { return fmt::format("gradsync-id-{}", rank); }

/// One rank's part in the rendezvous. It owns what it uses, because its thread is detached if the store hangs.
class Rendezvous {
 public:
  Rendezvous(Store store, const Context& context)
      : store_(std::move(store)),
        rank_(context.rank),
        size_(context.size),
        timeout_(context.timeout),
        failure_(context.failure),
        wait_(context.wait({"start-up"})) {}

  [[nodiscard]] const Wait& wait() const { return wait_; }

  [[nodiscard]] std::string receive_id() const {
    std::random_device random;
    const std::string nonce = fmt::format("{:08x}{:08x}{}", random(), random(), kNonceEnd);
    store_.set(hello_key(rank_), nonce);
    std::string answer;
    if (!poll([&] { return (answer = store_.get(id_key(rank_)).value_or("")).starts_with(nonce); })) {
      const Finding finding = diagnose_missing_id();
      give_up();
      wait_.time_out_with(finding);
    }
    std::string id = answer.substr(nonce.size());
    store_.set(hello_key(rank_), id);
    return id;
  }

  void wait_for_all_ranks(const std::string& id) const {
    const std::string all_here = id + kAllHere;
    try {
      const bool in_time = rank_ == 0 ? distribute_id(id) : poll([&] { return hello(0) == all_here; });
      if (!in_time) time_out(id);
    } catch (const GroupError&) {
      give_up();
      throw;
    }
    if (rank_ == 0) store_.set(hello_key(0), all_here);
  }

 private:
  [[nodiscard]] std::string hello(int rank) const { return store_.get(hello_key(rank)).value_or(""); }

  void give_up() const { store_.set(hello_key(rank_), std::string(kGaveUp)); }

  /// Like `Wait::until`, but polls less often, because all ranks share the store.
  template <class Ready>
  [[nodiscard]] bool poll(Ready ready) const {
    const auto began = Clock::now();
    bool first = true;
    return wait_.until([&] {
      if (!std::exchange(first, false))
        std::this_thread::sleep_for(std::clamp<Clock::duration>((Clock::now() - began) / 4, 200us, 100ms));
      return ready();
    });
  }

  [[nodiscard]] bool distribute_id(const std::string& id) const {
    store_.set(hello_key(0), id);
    std::vector<std::string> answered(static_cast<std::size_t>(size_));
    std::vector<int> missing(answered.size() - 1);
    std::iota(missing.begin(), missing.end(), 1);
    return poll([&] {
      std::erase_if(missing, [&](int rank) {
        const std::string theirs = hello(rank);
        std::string& last = answered[static_cast<std::size_t>(rank)];
        if (theirs != last && theirs.ends_with(kNonceEnd)) store_.set(id_key(rank), (last = theirs) + id);
        return theirs == id;
      });
      return missing.empty();
    });
  }

  static Finding gave_up_finding(const std::vector<int>& gave_up) {
    return {fmt::format("{} gave up waiting for the others, in this start-up or in an earlier one with the same store",
                        name_ranks(gave_up))};
  }

  /// Decides whether rank 0 is to blame when this rank has timed out waiting for the id.
  [[nodiscard]] Finding diagnose_missing_id() const {
    const auto began = Clock::now();
    const std::string theirs = hello(0);
    if (theirs == kGaveUp) return gave_up_finding({0});
    // Rank 0 makes two store calls per rank in each sweep and may have just missed this rank, so allow a few sweeps.
    const bool may_be_busy =
        !theirs.empty() && !theirs.ends_with(kAllHere) && (Clock::now() - began) * 8 * size_ > timeout_;
    if (may_be_busy) return {"the store is too slow for rank 0 to have reached this rank"};
    return {"still waiting for rank 0", {0}};
  }

  [[noreturn]] void time_out(const std::string& id) const {
    // Lower ranks diagnose first and report to the rest, so that not every rank has to read every key.
    std::this_thread::sleep_for(100ms * static_cast<int>(std::bit_width(static_cast<unsigned>(rank_))));
    std::vector<int> missing;
    std::vector<int> gave_up;
    bool unanswered = false;
    for (int rank = 1; rank < size_; ++rank) {
      failure_->refresh_and_check();
      const std::string theirs = hello(rank);
      if (theirs.ends_with(kNonceEnd)) {
        unanswered = unanswered || !store_.get(id_key(rank)).value_or("").starts_with(theirs);
      } else if (theirs != id) {
        (theirs == kGaveUp ? gave_up : missing).push_back(rank);
      }
    }
    if (!missing.empty()) wait_.time_out_with({"still waiting for " + name_ranks(missing), missing});
    if (!gave_up.empty()) wait_.time_out_with(gave_up_finding(gave_up));
    // A rank that has not been given the id cannot answer an inquiry, however healthy it is.
    const std::string cause = "not all ranks have finished the rendezvous";
    if (unanswered) wait_.time_out_with({cause});
    wait_.time_out(cause);
  }

  Store store_;
  int rank_;
  int size_;
  Timeout timeout_;
  std::shared_ptr<Failure> failure_;
  Wait wait_;
};

/// Runs `call` on a thread that can be abandoned, because the store's functions are user code and may never return.
void use_store(const Context& context, const Wait& wait, std::function<void()> call) {
  const auto deadline = wait.deadline() + kGrace + (context.monitor ? kLongestInquiry : 0s);
  if (!context.or_fail([&] { return run_until(deadline, std::move(call)); }))
    wait.time_out_with({"a call to the store has not returned"});
}

}  // namespace

std::string receive_id(const Store& store, const Context& context) {
  const Rendezvous rendezvous(store, context);
  const auto id = std::make_shared<std::string>();
  use_store(context, rendezvous.wait(), [=] { *id = rendezvous.receive_id(); });
  return *id;
}

void wait_for_all_ranks(const Store& store, const Context& context, const std::string& id) {
  const Rendezvous rendezvous(store, context);
  use_store(context, rendezvous.wait(), [=] { rendezvous.wait_for_all_ranks(id); });
}

}  // namespace gradsync::detail
