// A setup is a backend together with its options. Each test of a suite runs once on each setup that the suite lists.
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
  /// Shrinks the chunks in which data is sent, so that a few thousand elements take many rounds.
  bool small_rounds = true;
  /// How the ranks are divided among simulated hosts.
  Hosts hosts = Hosts::real;
  /// Starts from a store instead of from MPI, so that host memory goes over UCX, and the side channel over TCP.
  bool from_store = false;

  friend std::ostream& operator<<(std::ostream& stream, const Setup& setup) { return stream << setup.name; }
};

std::vector<Setup> all_setups();
std::vector<Setup> device_setups();

/// Picks each rank's GPU. All ranks must call this once, before GoogleTest instantiates the tests.
void find_devices();
/// Returns whether every rank has the GPU that the setup needs. If not, adds its name to `skipped_setups`.
bool can_run(const Setup& setup);
std::vector<Setup> runnable(std::vector<Setup> setups);
/// The setups that a suite asked for but that lack GPUs. Together they are reported as one skipped test.
const std::set<std::string>& skipped_setups();
/// Destroys the groups that `OnEveryRank::group` has cached. All ranks must call this.
void release_shared_groups();

/// The fixture of all suites.
class OnEveryRank : public testing::TestWithParam<Setup> {
 protected:
  void SetUp() override;

  /// The setup's group, which all tests share. A test that makes its group fail must use `new_group` instead.
  static const ProcessGroup& group();
  static ProcessGroup new_group(std::chrono::milliseconds timeout = std::chrono::seconds(30),
                                const Diagnostics& diagnostics = {});
  /// Returns a new group with the shortest timeout in which the rendezvous reliably completes on this machine.
  static ProcessGroup short_timeout_group();
  /// The timeout of the group that `short_timeout_group` last returned.
  static std::chrono::milliseconds short_timeout();
  Machine& machine() { return *machine_; }

  /// Whether reductions must give the reference bits even without `deterministic`.
  static bool exact() { return group().always_deterministic(); }
  /// Returns every rank's random input to a reduction, indexed by rank.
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
