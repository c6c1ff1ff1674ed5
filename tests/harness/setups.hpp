// The kinds of group that every suite runs on.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <ostream>
#include <set>
#include <string>
#include <vector>

#include <gradsync/process_group.hpp>

#include "tests/harness/world.hpp"
#include "tests/support/machine.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {

struct Setup {
  enum class Hosts : std::uint8_t { real, two, one_each };

  const char* name = "";
  bool on_device = false;
  bool nccl = false;
  /// Shrinks the pieces that data moves in, so that a few thousand elements take many rounds.
  bool small_rounds = true;
  /// Splits the ranks into pretend hosts.
  Hosts hosts = Hosts::real;

  friend std::ostream& operator<<(std::ostream& stream, const Setup& setup) { return stream << setup.name; }
};

std::vector<Setup> all_setups();
std::vector<Setup> device_setups();

/// Collective, once, before GoogleTest instantiates the tests.
void find_devices();
/// Whether every rank has what the setup needs. If not, its name joins `setups_left_out`.
bool can_run(const Setup& setup);
/// Those of `setups` that can run.
std::vector<Setup> runnable(std::vector<Setup> setups);
/// The setups that a suite asked for and that lack GPUs. Together they are reported as one skipped test.
const std::set<std::string>& setups_left_out();
/// Collective.
void release_shared_groups();

/// The fixture of all suites.
class OnEveryRank : public testing::TestWithParam<Setup> {
 protected:
  void SetUp() override;

  /// Made once and used by test after test, so a test that fails its group must use `new_group`.
  static const ProcessGroup& group();
  static ProcessGroup new_group(std::chrono::milliseconds timeout = std::chrono::seconds(30),
                                const Diagnostics& diagnostics = {});
  /// With the shortest timeout that start-up can be relied on to meet.
  static ProcessGroup impatient_group();
  /// The timeout of the last such group.
  static std::chrono::milliseconds impatience();
  Machine& machine() { return *machine_; }

  /// Whether reductions must give the reference bits even without `deterministic`.
  static bool exact() { return group().always_deterministic(); }
  /// What each rank brings to a reduction, by rank.
  static std::vector<Values> terms(std::uint64_t seed, std::size_t count, DType dtype = DType::f32);
  static bool same_on_all_ranks(const Values& values);

  const int rank_ = world::rank();
  const int size_ = world::size();
  const std::size_t self_ = static_cast<std::size_t>(rank_);
  const std::size_t ranks_ = static_cast<std::size_t>(size_);

 private:
  std::unique_ptr<Machine> machine_;
};

}  // namespace gradsync::test

/// Instantiates a suite for those of the setups that can run, which may be none.
#define GRADSYNC_RUN_ON(suite, setups)                                                     \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(suite);                                    \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::gradsync::test::runnable(setups)), \
                           testing::PrintToStringParamName())
