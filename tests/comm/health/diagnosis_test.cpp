#include <gtest/gtest.h>

#include "comm/health/inquiry.hpp"
#include "comm/health/messages.hpp"
#include "comm/health/side_channel.hpp"
#include "comm/health/verdict.hpp"

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;
using State = FlightRecorder::State;
using Reply = PeerStatus::Reply;

/// Tests which ranks are blamed, given each rank's status. Each call of `add` adds a rank that has issued the named
/// collectives. Rank 0 is waiting in its last collective.
class Verdict : public testing::Test {
 protected:
  void add(std::initializer_list<const char*> issued, State last = State::started, int comm_id = 0) {
    FlightRecorder recorder;
    recorder.open_communicator();
    for (const char* const& what : issued) {
      const Label label = recorder.note(comm_id, {what}, Signature::of(what), true);
      recorder.advance(label, &what + 1 == issued.end() ? last : State::done);
      if (answers_.empty()) subject_ = recorder.find(label).value_or(subject_);
    }
    answers_.push_back({decode<Answers>(encode(Answers{.groups = {{recorder.status(), {0}}}})).groups.at(0).status});
  }

  Finding finding(Trigger trigger = Trigger::timeout) {
    return judge(subject_, 0, answers_, trigger).value_or(Finding{"none"});
  }

  void add_unanswered(Reply reply) { answers_.push_back({.reply = reply}); }
  /// Makes the most recently added rank leave the group, and returns its final status.
  Status depart() {
    Status status = answers_.back().status.value_or(Status{});
    status.depart();
    answers_.back().status = status;
    return status;
  }

  PeerStatuses answers_;
  FlightRecorder::Record subject_;
};

TEST_F(Verdict, NamesASilentRankButNotThoseThatWaitForIt) {
  add({"a", "b"});
  add_unanswered(Reply::silent);
  add({"c"}, State::started, 1);
  add({"a", "b"}, State::issued);
  EXPECT_EQ(finding().cause, "rank 1 gave no answer (it is stopped, killed or cut off)");
  EXPECT_EQ(finding().culprits, std::vector{1});
}

// The straggler may be waiting for the silent rank outside gradsync, or the silent rank may only have lost its side
// channel, so either one could be at fault.
TEST_F(Verdict, BlamesNobodyIfThereIsBothAStragglerAndASilentRank) {
  add({"a", "b"});
  add({"a"}, State::done);
  add_unanswered(Reply::silent);
  EXPECT_EQ(finding().cause, "rank 2 gave no answer (it is stopped, killed or cut off), and rank 1 has not issued it");
  EXPECT_TRUE(finding().culprits.empty());
  EXPECT_EQ(finding(Trigger::error).culprits, std::vector{2});
}

TEST_F(Verdict, PrefersARankThatNeverAnsweredToOneThatHasStopped) {
  add({"a"});
  add({"a"});
  answers_.back().reply = Reply::silent;
  EXPECT_EQ(finding().culprits, std::vector{1});
  add_unanswered(Reply::silent);
  EXPECT_EQ(finding().culprits, std::vector{2});
}

TEST_F(Verdict, NamesNeitherASlowRankNorOneThatMayBeWaitingForIt) {
  add({"a"});
  add({"c"}, State::started, 1);
  add_unanswered(Reply::pending);
  EXPECT_EQ(finding().cause, "none");
}

TEST_F(Verdict, NamesARankThatHasLeftOnlyIfItLeftTooEarly) {
  add({"a", "b"});
  add({"a", "b"}, State::done);
  const Status finished = depart();
  EXPECT_EQ(finding().cause, "none");
  EXPECT_FALSE(judge_departures(subject_, 0, {{1, finished}}));
  add({"a"}, State::done);
  const Status early = depart();
  EXPECT_EQ(finding().cause, "rank 2 has left the group without issuing it");
  EXPECT_EQ(judge_departures(subject_, 0, {{2, early}}).value_or(Finding{}).culprits, std::vector{2});
}

TEST_F(Verdict, SeesADeadlockBetweenCommunicators) {
  add({"barrier"});
  add({"bucket"}, State::started, 1);
  EXPECT_EQ(finding().cause, "rank 1 has not issued it: it is in bucket");
}

TEST_F(Verdict, BlamesNobodyIfAllHaveStarted) {
  add({"a"});
  add({"a"});
  EXPECT_EQ(finding().cause, "none");
}

TEST_F(Verdict, FindsAnEarlierMismatchOnlyOnceTheWaitHasFailed) {
  add({"a", "odd", "c"});
  add({"a", "usual", "c"});
  add({"a", "usual", "c"});
  EXPECT_EQ(finding().cause, "rank 1 and rank 2 issued usual as collective 2, but rank 0 issued odd");
  EXPECT_EQ(finding().culprits, std::vector{0});
  EXPECT_EQ(finding(Trigger::stall).cause, "none");
}

TEST_F(Verdict, AMismatchIsProvisionalWhileLateRanksCouldChangeTheMajority) {
  add({"a", "usual"});
  add({"a", "odd"});
  EXPECT_FALSE(finding(Trigger::stall).provisional);
  add({"a"});
  EXPECT_TRUE(finding(Trigger::stall).provisional);
  add({"a", "usual"});
  EXPECT_TRUE(finding(Trigger::stall).provisional);
  add({"a", "usual"});
  EXPECT_FALSE(finding(Trigger::stall).provisional);
  EXPECT_EQ(finding(Trigger::stall).culprits, std::vector{1});
}

TEST_F(Verdict, StaysShortForThousandsOfRanks) {
  add({"a"});
  answers_.resize(5000, {.reply = Reply::silent});
  EXPECT_LT(finding().cause.size(), 200U);
  EXPECT_EQ(finding().culprits.size(), 4999U);
}

/// Tests when a rank that has not answered counts as silent. Rank 0 of 3 sends the query at time `at`, and sending it
/// takes `sending`.
class Inquiries : public testing::Test {
 protected:
  void ask(bool final, Clock::duration at = 0s, Clock::duration sending = 0s) {
    inquiry_.begin(final);
    send(at, sending);
  }
  void send(Clock::duration at, Clock::duration sending = 0s) {
    question_ = inquiry_.due(Clock::time_point(at)).value_or(Question{});
    ASSERT_NE(question_.serial, 0U);
    inquiry_.note_sent(Clock::time_point(at - sending), Clock::time_point(at));
  }
  void answer(int rank, Clock::duration at) {
    inquiry_.note_answers({question_, {{{}, {rank}}}}, Clock::time_point(at));
  }
  Reply reply_at(Clock::duration at, std::size_t rank) {
    inquiry_.note_listened(Clock::time_point(at));
    return inquiry_.peer_statuses({})[rank].reply;
  }

  Inquiry inquiry_{0, 3};
  Question question_;
};

TEST_F(Inquiries, ARankIsSilentOnlyAfterTwoSeconds) {
  ask(true);
  answer(1, 10ms);
  EXPECT_EQ(reply_at(1900ms, 2), Reply::pending);
  EXPECT_FALSE(inquiry_.is_complete());
  EXPECT_EQ(reply_at(2100ms, 2), Reply::silent);
  EXPECT_TRUE(inquiry_.is_complete());
}

TEST_F(Inquiries, ASlowStoreOrASlowAnswerGivesTheOthersMoreTime) {
  ask(true, 0s, 400ms);
  EXPECT_EQ(reply_at(4s, 2), Reply::pending);
  answer(1, 4s);
  EXPECT_EQ(reply_at(5s, 2), Reply::pending);
  EXPECT_EQ(reply_at(6s, 2), Reply::silent);
}

TEST_F(Inquiries, AnAnswerToAnotherRankDoesNotCount) {
  ask(true);
  inquiry_.note_answers({{2, question_.serial, true}, {{{}, {1}}}}, {});
  EXPECT_EQ(inquiry_.awaited(), (std::vector{1, 2}));
}

TEST_F(Inquiries, SilenceCountsAnewAfterTheQuestionMayHaveBeenLost) {
  ask(true);
  inquiry_.restart_silence_timers();
  EXPECT_EQ(reply_at(5s, 2), Reply::pending);
  send(5s);
  EXPECT_EQ(reply_at(6s, 2), Reply::pending);
  EXPECT_EQ(reply_at(7s, 2), Reply::silent);
}

TEST_F(Inquiries, SilenceSinceTheStallNeedsNoFurtherWait) {
  ask(false);
  answer(1, 10ms);
  ask(true, 20s);
  EXPECT_EQ(reply_at(20s, 1), Reply::pending);
  EXPECT_EQ(reply_at(20s, 2), Reply::silent);
}

TEST(FlightRecorder, KeepsTheLastOperationsAndTheUnfinished) {
  FlightRecorder recorder;
  const Label first = recorder.note(0, {"first"}, {}, true);
  Label last;
  for (std::size_t i = 0; i < FlightRecorder::kCapacity; ++i) last = recorder.note(0, {"later"}, {}, true);
  EXPECT_EQ(recorder.oldest_unfinished().value_or(FlightRecorder::Record{}).sequence, 1U);
  recorder.advance(first, State::done);
  EXPECT_FALSE(recorder.find(first));
  const auto record = recorder.find(last).value_or(FlightRecorder::Record{});
  EXPECT_TRUE(record.state == State::issued && record.sequence == FlightRecorder::kCapacity + 1);
}

TEST(SideChannelMessages, NeverExceedTheSizeLimit) {
  const Report report{std::string(1'000'000, '\x01'), std::vector<int>(100'000, 1'000'000)};
  EXPECT_LE(encode(report).size(), SideChannel::kMostBytes);
  EXPECT_EQ(decode<Report>(encode(Report{"权重 \"w\"\n"})).message, "权重 \"w\"\n");

  Status status;
  for (int comm_id = 0; comm_id < 100; ++comm_id)
    status.communicators[comm_id].nearby.resize(12, {.text = std::string(80, 'x')});
  const std::string text = encode(Answers{.groups = {3, {status, std::vector<int>(20'000, 100'000)}}});
  EXPECT_LE(text.size(), SideChannel::kMostBytes);
  EXPECT_EQ(decode<Answers>(text).groups.size(), 1U);
}

}  // namespace
}  // namespace gradsync::detail
