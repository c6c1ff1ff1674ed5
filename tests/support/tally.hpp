#pragma once

#include <cstdio>

namespace gradsync::test {

/// A test program's totals. They give its exit status, and the summary line that summarize.py adds up.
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
