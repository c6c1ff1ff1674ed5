// A fixture for tests of NCCL groups on the simulated device, in which each rank is a thread.
#pragma once

#include <gtest/gtest.h>

#include <future>
#include <vector>

#include <gradsync/nccl.hpp>

#include "tests/sim/setting.hpp"
#include "tests/sim/sim.hpp"

namespace gradsync::test {

inline constexpr int kRanks = 3;

template <class Body>
void on_each_rank(Body body, int size = kRanks) {
  std::vector<std::future<void>> ranks(static_cast<std::size_t>(size));
  for (int rank = 0; auto& result : ranks) result = std::async(std::launch::async, body, rank++);
  for (auto& result : ranks) result.get();
}

class NcclFixture : public testing::Test {
 protected:
  [[nodiscard]] ProcessGroup join(int rank, std::chrono::milliseconds timeout = std::chrono::seconds(20),
                                  int size = kRanks) const {
    return make_nccl_group(store_, rank, size, {.device = rank % sim::kDevices, .timeout = timeout});
  }

  Store store_ = memory_store();
};

}  // namespace gradsync::test
