// Tests that go wrong on purpose, for tests/harness/test_harness.py to see what the harness makes of them.
#include <gtest/gtest.h>

#include <thread>

#include "tests/harness/world.hpp"

namespace gradsync::test {
namespace {

TEST(OnPurpose, Passes) { EXPECT_LT(world::rank(), world::size()); }
TEST(OnPurpose, FailsOnRankOne) { EXPECT_NE(world::rank(), 1); }
TEST(OnPurpose, Skips) { GTEST_SKIP(); }
TEST(OnPurpose, HangsOnRankOne) { std::this_thread::sleep_for(std::chrono::hours(world::rank())); }

}  // namespace
}  // namespace gradsync::test
