#include "comm/bootstrap/store_rendezvous.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <random>
#include <thread>

#include "comm/base/rank_tree.hpp"

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kGaveUp = "gave-up";
constexpr const char* kReady = " ready ";
constexpr const char* kAllHere = " all here ";
/// Each rank passes up a word, such as its host's identity. A parent whose subtree has several passes up this one.
constexpr const char* kMixedWords = "*";
constexpr const char* kUnfinished = "not all ranks have finished the rendezvous";
constexpr char kNonceEnd = '-';

std::string hello_key(int rank) { return fmt::format("gradsync-hello-{}", rank); }
std::string text_key(int rank) { return fmt::format("gradsync-text-{}", rank); }
std::string id_key(int rank) { return fmt::format("gradsync-id-{}", rank); }

/// One rank's part in the rendezvous. It owns what it uses, because its thread is detached if the store hangs.
class Rendezvous {
 public:
  Rendezvous(Store store, const Context& context)
      : store_(std::move(store)),
        rank_(context.rank),
        size_(context.size),
        tree_(context.size),
        timeout_(context.timeout),
        has_monitor_(context.monitor != nullptr),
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
      store_.set(hello_key(rank_), std::string(kGaveUp));
      wait_.time_out_with(finding);
    }
    std::string id = answer.substr(nonce.size());
    store_.set(hello_key(rank_), id);
    return id;
  }

  [[nodiscard]] bool wait_for_all_ranks(const std::string& id, std::string word) const {
    const std::string all_here = id + kAllHere;
    try {
      if (rank_ == 0) store_.set(hello_key(0), id);
      if (!serve_children(id, word)) time_out(id);
      store_.set(hello_key(rank_), (rank_ == 0 ? all_here : id + kReady) + word);
      if (rank_ != 0 && !poll([&] { return (word = read_verdict(id)).starts_with(all_here); })) time_out(id);
    } catch (const GroupError&) {
      store_.set(hello_key(rank_), fmt::format("{} {} {}", kGaveUp, id, encode(failure_->report())));
      // The store may end with this process, so the others get the time to read that.
      if (rank_ == 0 && !has_monitor_) std::this_thread::sleep_for(2 * kLongestPause);
      throw;
    }
    return !word.ends_with(kMixedWords);
  }

  [[nodiscard]] std::optional<std::string> pass_to_children(const std::string& id, const std::string& text) const {
    if (!tree_.children(rank_).empty()) store_.set(text_key(rank_), id + text);
    if (rank_ == 0) return std::nullopt;
    const int parent = tree_.ancestor(rank_);
    std::string theirs;
    if (!poll([&] { return (theirs = store_.get(text_key(parent)).value_or("")).starts_with(id); }))
      wait_.time_out_with({fmt::format("still waiting for rank {}", parent), {parent}});
    return theirs.substr(id.size());
  }

 private:
  static constexpr auto kLongestPause = 300ms;

  [[nodiscard]] std::string hello(int rank) const { return store_.get(hello_key(rank)).value_or(""); }

  /// Returns what rank 0 says. If that is the error with which it has given up this rendezvous, throws it.
  [[nodiscard]] std::string read_verdict(const std::string& id) const {
    std::string verdict = hello(0);
    if (const std::string failed = fmt::format("{} {} ", kGaveUp, id); verdict.starts_with(failed))
      failure_->adopt(decode<Report>(verdict.substr(failed.size())));
    failure_->check();
    return verdict;
  }

  /// Like `Wait::until`, but polls less often, because all ranks share the store.
  template <class Ready>
  [[nodiscard]] bool poll(Ready ready) const {
    const auto began = Clock::now();
    bool first = true;
    return wait_.until([&] {
      if (!std::exchange(first, false))
        std::this_thread::sleep_for(std::clamp<Clock::duration>((Clock::now() - began) / 2, 2ms, kLongestPause));
      return ready();
    });
  }

  /// Gives the children the id, waits until they are ready, and merges their words into `word`.
  [[nodiscard]] bool serve_children(const std::string& id, std::string& word) const {
    const std::string ready = id + kReady;
    std::map<int, std::string> answered;
    std::vector<int> missing = tree_.children(rank_);
    return poll([&] {
      std::erase_if(missing, [&](int rank) {
        const std::string theirs = hello(rank);
        std::string& last = answered[rank];
        if (theirs != last && theirs.ends_with(kNonceEnd)) store_.set(id_key(rank), (last = theirs) + id);
        if (theirs.starts_with(ready) && theirs != ready + word) word = kMixedWords;
        return theirs.starts_with(ready);
      });
      if (rank_ != 0 && !missing.empty()) std::ignore = read_verdict(id);
      return missing.empty();
    });
  }

  static Finding gave_up_finding(const std::vector<int>& gave_up) {
    return {fmt::format("{} gave up waiting for the others, in this start-up or in an earlier one with the same store",
                        name_ranks(gave_up))};
  }

  /// Decides who is to blame when this rank has timed out waiting for the id.
  [[nodiscard]] Finding diagnose_missing_id() const {
    const auto began = Clock::now();
    const std::string first = hello(0);
    const Clock::duration call_time = Clock::now() - began;
    if (first.starts_with(kGaveUp)) return gave_up_finding({0});
    if (first.empty() || first.find(kAllHere) != std::string::npos) return {"still waiting for rank 0", {0}};
    // A parent makes two store calls per child in each sweep and may have just missed this rank, so allow a few sweeps.
    if (call_time * 8 * std::min(size_, RankTree::kFanOut) > timeout_)
      return {"the store is too slow for rank 0 to have reached this rank"};
    // The highest rank on the way from rank 0 that lacks the id holds up those below it.
    int blocker = 0;
    for (int above = tree_.ancestor(rank_); above != 0; above = tree_.ancestor(above)) {
      if (!hello(above).starts_with(first)) blocker = above;
    }
    if (blocker == 0) blocker = tree_.ancestor(rank_);
    const std::string theirs = hello(blocker);
    if (theirs.starts_with(kGaveUp)) return gave_up_finding({blocker});
    if (theirs.ends_with(kNonceEnd)) return {kUnfinished};
    return {fmt::format("still waiting for rank {}", blocker), {blocker}};
  }

  [[noreturn]] void time_out(const std::string& id) const {
    // Lower ranks diagnose first and report to the rest, so that not every rank has to read every key.
    std::this_thread::sleep_for(100ms * static_cast<int>(std::bit_width(static_cast<unsigned>(rank_))));
    std::vector<int> missing;
    std::vector<int> gave_up;
    std::vector<int> stalled;
    bool unanswered = false;
    for (int rank = 1; rank < size_; ++rank) {
      failure_->refresh_and_check();
      if (rank_ != 0 && rank % RankTree::kFanOut == 1) std::ignore = read_verdict(id);
      const std::string theirs = hello(rank);
      if (theirs.ends_with(kNonceEnd)) {
        const bool answered = store_.get(id_key(rank)).value_or("").starts_with(theirs);
        unanswered = unanswered || !answered;
        if (answered) stalled.push_back(rank);
      } else if (!theirs.starts_with(id)) {
        (theirs.starts_with(kGaveUp) ? gave_up : missing).push_back(rank);
      } else if (theirs == id && tree_.children(rank).empty()) {
        stalled.push_back(rank);
      }
    }
    // With a monitor, an inquiry can tell a rank that has stopped from one whose store is slow.
    if (missing.empty() && !has_monitor_) missing = stalled;
    if (!missing.empty()) wait_.time_out_with({"still waiting for " + name_ranks(missing), missing});
    if (!gave_up.empty()) wait_.time_out_with(gave_up_finding(gave_up));
    // A rank that has not been given the id cannot answer an inquiry, however healthy it is.
    if (unanswered) wait_.time_out_with({kUnfinished});
    wait_.time_out(kUnfinished);
  }

  Store store_;
  int rank_;
  int size_;
  RankTree tree_;
  Timeout timeout_;
  bool has_monitor_;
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

bool wait_for_all_ranks(const Store& store, const Context& context, const std::string& id, const std::string& word) {
  const Rendezvous rendezvous(store, context);
  const auto same = std::make_shared<bool>();
  use_store(context, rendezvous.wait(), [=] { *same = rendezvous.wait_for_all_ranks(id, word); });
  return *same;
}

std::optional<std::string> pass_to_children(const Store& store, const Context& context, const std::string& id,
                                            const std::string& text) {
  const Rendezvous rendezvous(store, context);
  const auto theirs = std::make_shared<std::optional<std::string>>();
  use_store(context, rendezvous.wait(), [=] { *theirs = rendezvous.pass_to_children(id, text); });
  return *theirs;
}

}  // namespace gradsync::detail
