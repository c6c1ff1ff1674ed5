#pragma once

#include <cstdio>

namespace gradsync::test {

/// How a test program ends: with a line that tests/summarize.py adds up, and an exit status.
struct Tally {
  int passed = 0;
  int failed = 0;
  int skipped = 0;

  void print() const { std::printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped); }

  [[nodiscard]] int exit_status() const {
    constexpr int kAllSkipped = 77;
    if (failed > 0 || passed + skipped == 0) return 1;
    return passed == 0 ? kAllSkipped : 0;
  }
};

}  // namespace gradsync::test
