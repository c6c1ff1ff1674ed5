// Plays one inquiry among thousands of emulated ranks, in virtual time, through the real messages.
#include "comm/health/relay.hpp"

#include <gtest/gtest.h>

#include "comm/base/rank_tree.hpp"
#include "comm/health/inquiry.hpp"

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

/// Rank 0 asks. All other ranks wait in the same collective, except for those that are `dead` and the `straggler`.
class Emulation {
 public:
  struct Options {
    int size = 0;
    int straggler = -1;
    std::set<int> dead{};
    /// Whether answers are left in a store, from which the ranks that await them read them, instead of being sent.
    bool through_store = false;
  };

  explicit Emulation(Options options) : options_(std::move(options)), inquiry_(0, options_.size) {
    FlightRecorder recorder;
    late_ = recorder.status();
    const Label label = recorder.note(0, {"barrier"}, Signature::of("barrier"), true);
    recorder.advance(label, FlightRecorder::State::started);
    subject_ = recorder.find(label).value_or(subject_);
    waiting_ = recorder.status();
    for (int rank = 0; rank < options_.size; ++rank) relays_.emplace_back(rank, options_.size);
  }

  /// Each round is one poll of every rank, and what is sent in a round arrives in the next.
  std::vector<int> find_culprits() {
    inquiry_.begin(true);
    for (; !inquiry_.is_complete() && elapsed() < kLongestInquiry - 1s; now_ += 125ms) {
      arrived_ = std::exchange(sent_, {});
      for (int rank = 1; rank < options_.size; ++rank) {
        if (!options_.dead.contains(rank)) poll_relay(rank);
      }
      for (const Answers& answers : receive(0, inquiry_.awaited())) inquiry_.note_answers(answers, now_);
      inquiry_.note_listened(now_);
      question_ = inquiry_.due(now_);
      if (question_) inquiry_.note_sent(now_, now_);
    }
    return judge(subject_, 0, inquiry_.peer_statuses(waiting_), Trigger::timeout).value_or(Finding{}).culprits;
  }

  [[nodiscard]] Clock::duration elapsed() const { return now_.time_since_epoch(); }
  /// The most ranks that any rank has heard from, or whose keys it has read.
  [[nodiscard]] std::size_t most_peers() const {
    std::size_t most = 0;
    for (const auto& [rank, peers] : peers_) most = std::max(most, peers.size());
    return most;
  }

 private:
  std::vector<Answers> receive(int rank, const std::vector<int>& awaited) {
    std::vector<Answers> messages;
    for (const int peer : options_.through_store ? awaited : std::vector<int>()) {
      peers_[rank].insert(peer);
      if (const auto found = keys_.find(peer); found != keys_.end()) messages.push_back(found->second);
    }
    for (auto [at, end] = arrived_.equal_range(rank); at != end; ++at) messages.push_back(at->second);
    return messages;
  }

  void poll_relay(int rank) {
    Relay& relay = relays_[static_cast<std::size_t>(rank)];
    for (const Answers& answers : receive(rank, relay.awaited(now_))) relay.merge(answers);
    if (question_) relay.hear(*question_, [&] { return rank == options_.straggler ? late_ : waiting_; }, {}, now_);
    auto outgoing = relay.due();
    if (!outgoing) return;
    relay.note_sent();
    // The large messages are encoded, so that the limit on their size applies.
    if (outgoing->to == 0) outgoing->answers = decode<Answers>(encode(outgoing->answers));
    if (options_.through_store) {
      keys_[rank] = std::move(outgoing->answers);
    } else if (!options_.dead.contains(outgoing->to)) {
      peers_[outgoing->to].insert(rank);
      sent_.emplace(outgoing->to, std::move(outgoing->answers));
    }
  }

  Options options_;
  Inquiry inquiry_;
  std::vector<Relay> relays_;
  Status waiting_;
  Status late_;
  FlightRecorder::Record subject_;
  Clock::time_point now_;
  std::optional<Question> question_;
  std::multimap<int, Answers> sent_;
  std::multimap<int, Answers> arrived_;
  std::map<int, Answers> keys_;
  std::map<int, std::set<int>> peers_;
};

TEST(Relays, NameTheStragglerAmong16384Ranks) {
  for (const bool through_store : {false, true}) {
    Emulation job({.size = 16'384, .straggler = 12'345, .through_store = through_store});
    EXPECT_EQ(job.find_culprits(), std::vector{12'345});
    EXPECT_LE(job.most_peers(), std::size_t{RankTree::kFanOut});
    EXPECT_LE(job.elapsed(), 1s);
  }
}

TEST(Relays, NameTheDeadRanksButNotThoseBelowThem) {
  for (const bool through_store : {false, true}) {
    const std::vector dead{1, 2, 17, 273, 4'400};
    Emulation job({.size = 4'500, .dead = {dead.begin(), dead.end()}, .through_store = through_store});
    EXPECT_EQ(job.find_culprits(), dead);
    EXPECT_LE(job.most_peers(), std::size_t{6} * RankTree::kFanOut);
    EXPECT_LE(job.elapsed(), 6s);
  }
}

TEST(RankTree, NeighboursAreMutualAndFew) {
  for (const int size : {2, 17, 18, 100}) {
    for (int rank = 0; rank < size; ++rank) {
      for (const int other : neighbours_of(rank, size))
        EXPECT_EQ(std::ranges::count(neighbours_of(other, size), rank), 1);
    }
  }
  EXPECT_EQ(neighbours_of(5, 16'384).size(), 27U);
}

}  // namespace
}  // namespace gradsync::detail
