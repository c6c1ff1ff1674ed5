// Tests that a broadcast makes the ranks' replicas equal, and that `compare_replicas` finds where they differ.
#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

class Replicas : public OnEveryRank {
 protected:
  /// Returns buffers of several types and sizes, filled with values that are specific to rank `owner`.
  std::vector<Buffer> model_of(std::size_t owner, std::vector<Values>* values = nullptr) {
    std::vector<Buffer> model;
    for (const auto& [count, dtype] : {std::pair{5U, DType::u8},
                                       {7001U, DType::f32},
                                       {0U, DType::f32},
                                       {3U, DType::bf16},
                                       {1U, DType::i64},
                                       {333U, DType::f64}}) {
      const Values own = terms(model.size(), count, dtype)[owner];
      model.push_back(machine().buffer(own, dtype));
      if (values != nullptr) values->push_back(own);
    }
    return model;
  }
};

TEST_P(Replicas, OneBroadcastMakesThemEqual) {
  const std::vector<Buffer> model = model_of(self_);
  EXPECT_EQ(group().compare_replicas(model).has_value(), size_ > 1);
  std::vector<Values> expected;
  model_of(ranks_ - 1, &expected);
  group().broadcast(model, size_ - 1).wait();
  for (std::size_t i = 0; i < model.size(); ++i) EXPECT_TRUE(same(machine().read(model[i]), expected[i])) << i;
  EXPECT_FALSE(group().compare_replicas(model));
}

TEST_P(Replicas, TheFirstDifferenceIsFoundAndTheMinorityNamed) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  // There are more buffers than fit in one batch of digests.
  const Buffer memory = machine().buffer(Values(2200, 0.0));
  std::vector<Buffer> pairs(1100);
  for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = part(memory, 2 * i, 2);
  const auto expect = [&](std::size_t index, const Values& usual, const Values& different) {
    machine().write(pairs[index], rank_ == 1 ? different : usual);
    const Divergence found = group().compare_replicas(pairs).value_or(Divergence());
    EXPECT_EQ(found.buffer, index);
    EXPECT_EQ(found.ranks, (size_ == 2 ? std::vector{0, 1} : std::vector{1}));
  };
  expect(1099, {0.0, 0.0}, {0.0, -0.0});
  expect(7, {1, 2}, {2, 1});
}

TEST_P(Replicas, MismatchedListsFailTheGroup) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = new_group();
  const Buffer buffer = machine().buffer(Values(rank_ == 0 ? 4 : 5));
  EXPECT_TRUE(throws<GroupError>([&] { std::ignore = own.compare_replicas(buffer); }, {"lists differ", "rank 0"}));
  EXPECT_TRUE(throws<GroupError>([&] { own.check(); }, {"lists differ"}));
}

GRADSYNC_RUN_ON(Replicas, all_setups());

}  // namespace
}  // namespace gradsync::test
