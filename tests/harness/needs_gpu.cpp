// Link this file into a program whose tests all need a GPU. If there is no GPU, the program reports one skipped test.
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

#include "tests/support/machine.hpp"
#include "tests/support/tally.hpp"

namespace gradsync::test {
namespace {

class NeedsGpu final : public testing::Environment {
  void SetUp() override {
    if (device_count() > 0) return;
    const Tally tally{.skipped = 1};
    std::puts("all tests: skipped (no GPU)");
    tally.print();
    std::exit(tally.exit_status());
  }
};

const testing::Environment* const needs_gpu = testing::AddGlobalTestEnvironment(new NeedsGpu);

}  // namespace
}  // namespace gradsync::test
