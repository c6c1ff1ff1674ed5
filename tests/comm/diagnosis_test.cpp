#include <gtest/gtest.h>

#include "comm/diagnosis/messages.hpp"
#include "comm/diagnosis/side_channel.hpp"
#include "comm/diagnosis/verdict.hpp"

namespace gradsync::detail {
namespace {

using State = FlightRecorder::State;

/// Ranks whose collectives are named by string literals. Rank 0 waits in its last.
class Verdict : public testing::Test {
 protected:
  void add(std::initializer_list<const char*> issued, State last = State::started, int lane = 0) {
    FlightRecorder recorder;
    recorder.open_lane();
    for (const char* const& what : issued) {
      const Label label = recorder.note(lane, {what}, Signature::of(what), true);
      recorder.advance(label, &what + 1 == issued.end() ? last : State::done);
      if (answers_.empty()) subject_ = recorder.find(label).value_or(subject_);
    }
    answers_.emplace_back(decode<Answer>(encode(Answer{0, recorder.status()})).status);
  }

  Finding finding(Occasion occasion = Occasion::timeout) {
    return judge(subject_, 0, answers_, occasion).value_or(Finding{"none"});
  }

  Answers answers_;
  FlightRecorder::Record subject_;
};

TEST_F(Verdict, NamesLateAndSilentRanksButNotThoseThatWaitForThem) {
  add({"a", "b"});
  add({"a"}, State::done);
  answers_.emplace_back();
  add({"c"}, State::started, 1);
  add({"a", "b"}, State::issued);
  EXPECT_EQ(finding().cause,
            "rank 2 gave no answer (it has left, or is stopped, killed or cut off); rank 1 has not issued it");
  EXPECT_EQ(finding().culprits, (std::vector{1, 2}));
  EXPECT_EQ(finding(Occasion::error).culprits, std::vector{2});
}

TEST_F(Verdict, SeesADeadlockBetweenLanes) {
  add({"barrier"});
  add({"bucket"}, State::started, 1);
  EXPECT_EQ(finding().cause, "rank 1 has not issued it: it is in bucket");
}

TEST_F(Verdict, BlamesNobodyIfAllHaveStarted) {
  add({"a"});
  add({"a"});
  EXPECT_EQ(finding().cause, "none");
}

TEST_F(Verdict, FindsAnEarlierDifferenceOnlyOnceTheWaitHasFailed) {
  add({"a", "odd", "c"});
  add({"a", "usual", "c"});
  add({"a", "usual", "c"});
  EXPECT_EQ(finding().cause, "rank 1 and rank 2 issued usual as collective 2, but rank 0 issued odd");
  EXPECT_EQ(finding().culprits, std::vector{0});
  EXPECT_EQ(finding(Occasion::stall).cause, "none");
}

TEST_F(Verdict, StaysShortForThousandsOfRanks) {
  add({"a"});
  answers_.resize(5000);
  EXPECT_LT(finding().cause.size(), 200U);
  EXPECT_EQ(finding().culprits.size(), 4999U);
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

TEST(SideChannelMessages, FitWhateverTheyCarry) {
  const Report report{std::string(1'000'000, '\x01'), std::vector<int>(100'000, 1'000'000)};
  EXPECT_LE(encode(report).size(), SideChannel::kMostBytes);
  EXPECT_EQ(decode<Report>(encode(Report{"权重 \"w\"\n"})).message, "权重 \"w\"\n");

  Answer answer;
  for (int lane = 0; lane < 100; ++lane) answer.status.lanes[lane].nearby.resize(12, {.text = std::string(80, 'x')});
  EXPECT_LE(encode(answer).size(), SideChannel::kMostBytes);
}

}  // namespace
}  // namespace gradsync::detail
