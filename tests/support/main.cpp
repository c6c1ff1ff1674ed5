// `main` for the tests that run in one process.
#include <gtest/gtest.h>

#include <cstdlib>

#include "tests/support/tally.hpp"

int main(int argc, char** argv) {
  setenv("RC_PARAMS", "seed=1", 0);
  GTEST_FLAG_SET(brief, true);
  testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  const auto& run = *testing::UnitTest::GetInstance();
  if (run.start_timestamp() == 0) return status;  // --help or --gtest_list_tests
  const gradsync::test::Tally tally{run.successful_test_count(), run.failed_test_count(), run.skipped_test_count()};
  tally.print();
  return status != 0 ? status : tally.exit_status();
}
