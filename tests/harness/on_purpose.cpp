// Tests that fail, skip or hang on purpose, so that test_harness.py can check how the harness reports them.
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

TEST(OnPurpose, Passes) { EXPECT_LT(world::rank(), world::size()); }
TEST(OnPurpose, FailsOnRankOne) { EXPECT_NE(world::rank(), 1); }
TEST(OnPurpose, Skips) { GTEST_SKIP(); }
TEST(OnPurpose, HangsOnRankOne) { std::this_thread::sleep_for(std::chrono::hours(world::rank())); }

class EverySetup : public OnEveryRank {};
TEST_P(EverySetup, First) { EXPECT_EQ(group().size(), size_); }
TEST_P(EverySetup, Second) { EXPECT_EQ(group().rank(), rank_); }
GRADSYNC_RUN_ON(EverySetup, std::getenv("WITH_SETUPS") == nullptr ? std::vector<Setup>() : all_setups());

}  // namespace
}  // namespace gradsync::test
