// Tests that call NCCL directly, with two ranks as threads. They run on both the model and NVIDIA's library, which
// checks that the model behaves like the library.
#include <gtest/gtest.h>
#include <nccl.h>

#include <array>
#include <future>
#include <string_view>

#include "tests/sim/sim.hpp"
#include "tests/sim/test_support.hpp"

namespace gradsync::sim {
namespace {

constexpr int kRanks = 2;
constexpr std::size_t kCount = 1024;

int version() {
  int code = 0;
  ncclGetVersion(&code);
  return code;
}

template <class Body>
auto start_on(int rank, Body body) {
  return std::async(std::launch::async, [=] {
    cudaSetDevice(rank);
    return body(rank);
  });
}

template <class Body>
void on_both(Body body) {
  auto first = start_on(0, body);
  start_on(1, body).get();
  first.get();
}

class BareNccl : public testing::Test {
 protected:
  BareNccl() {
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    on_both([&](int rank) { EXPECT_EQ(ncclCommInitRank(&communicator(rank), kRanks, id, rank), ncclSuccess); });
    before_ = counts(0);
  }

  ~BareNccl() override {
    on_both([&](int rank) { ncclCommAbort(communicator(rank)); });
  }

  ncclComm_t& communicator(int rank) { return communicators_.at(static_cast<std::size_t>(rank)); }
  [[nodiscard]] std::uint64_t increase_in(std::uint64_t Counts::* counter) const {
    return counts(0).*counter - before_.*counter;
  }

  template <class T>
  ncclResult_t sum(int rank, T* data, ncclDataType_t type = ncclFloat32, ncclRedOp_t op = ncclSum) {
    return ncclAllReduce(data, data, kCount, type, op, communicator(rank), nullptr);
  }

  /// Allreduces `rank + 1`, waits for the device, and returns the first element of the sum.
  float finished_sum(int rank) {
    const DeviceArray<float> values(kCount, static_cast<float>(rank + 1));
    EXPECT_EQ(sum(rank, values.data()), ncclSuccess);
    cudaDeviceSynchronize();
    return *values.data();
  }

 private:
  std::array<ncclComm_t, kRanks> communicators_{};
  Counts before_;
};

/// Since 2.22, NCCL connects when a collective is first used instead of when the communicator is created.
class BareLazyNccl : public BareNccl {
 protected:
  void SetUp() override {
    if (version() < NCCL_VERSION(2, 22, 0)) GTEST_SKIP() << "this NCCL connects at start-up";
  }
};

TEST_F(BareLazyNccl, OnlyTheFirstLaunchWaitsForTheOtherRank) {
  const DeviceArray<float> values(kCount, 1);
  auto first = start_on(0, [&](int rank) { return sum(rank, values.data()); });
  EXPECT_TRUE(stays_blocked(first));
  EXPECT_EQ(start_on(1, [&](int rank) { return finished_sum(rank); }).get(), 3);
  EXPECT_EQ(first.get(), ncclSuccess);
  EXPECT_EQ(sum(0, values.data()), ncclSuccess);
  EXPECT_EQ(start_on(1, [&](int rank) { return finished_sum(rank); }).get(), 5);
  EXPECT_EQ(increase_in(&Counts::connections), 1U);
  EXPECT_EQ(increase_in(&Counts::inline_connections), 1U);
  EXPECT_EQ(increase_in(&Counts::nccl_launches), 2U);
}

TEST_F(BareLazyNccl, ASimulatedGroupConnectsAndLaunchesNothing) {
  on_both([&](int rank) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    ncclGroupStart();
    sum<float>(rank, nullptr);
    EXPECT_EQ(ncclGroupSimulateEnd(&info), ncclSuccess);
  });
  EXPECT_EQ(increase_in(&Counts::connections), 1U);
  EXPECT_EQ(increase_in(&Counts::nccl_launches), 0U);
  on_both([&](int rank) { EXPECT_EQ(finished_sum(rank), 3); });
  EXPECT_EQ(increase_in(&Counts::inline_connections), 0U);
}

TEST_F(BareLazyNccl, AnAbortInsideAGroupEndsALaunchThatIsBlocked) {
  const DeviceArray<float> values(kCount, 1);
  auto launch = start_on(0, [&](int rank) { return sum(rank, values.data()); });
  EXPECT_TRUE(stays_blocked(launch));
  ncclGroupStart();
  ncclCommAbort(communicator(0));
  EXPECT_NE(launch.get(), ncclSuccess);
  ncclGroupEnd();
  communicator(0) = nullptr;
  EXPECT_EQ(counts(0).live_communicators, 0U);
}

TEST_F(BareNccl, AnAbortedKernelPassesStaleDataToItsPeer) {
  on_both([&](int rank) { EXPECT_EQ(finished_sum(rank), 3); });
  const DeviceArray<float> values(kCount, 1);
  EXPECT_EQ(sum(0, values.data()), ncclSuccess);
  ncclCommAbort(std::exchange(communicator(0), nullptr));
  EXPECT_NE(start_on(1, [&](int rank) { return finished_sum(rank); }).get(), 3);
}

TEST_F(BareNccl, AGroupRunsLargestFirstWhateverTheOrderOfItsCalls) {
  on_both([&](int rank) {
    const DeviceArray<std::uint64_t> large(kCount, 5);
    const DeviceArray<float> small(8, 2);
    ncclGroupStart();
    if (rank == 0) sum(rank, large.data(), ncclUint64);
    ncclReduce(small.data(), small.data(), 8, ncclFloat32, ncclSum, 1, communicator(rank), nullptr);
    if (rank == 1) sum(rank, large.data(), ncclUint64);
    EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
    cudaDeviceSynchronize();
    EXPECT_EQ(large.data()[kCount - 1], 10U);
    EXPECT_EQ(small.data()[7], rank == 1 ? 4 : 2);
  });
}

TEST_F(BareNccl, TheFirstSendToAPeerWaitsForItAndTakesMemory) {
  const DeviceArray<float> values(kCount, 4);
  auto send =
      start_on(0, [&](int) { return ncclSend(values.data(), kCount, ncclFloat32, 1, communicator(0), nullptr); });
  EXPECT_TRUE(stays_blocked(send));
  const auto receive = [&](int rank) {
    const DeviceArray<float> received(kCount, 0);
    EXPECT_EQ(ncclRecv(received.data(), kCount, ncclFloat32, 0, communicator(rank), nullptr), ncclSuccess);
    cudaDeviceSynchronize();
    return *received.data();
  };
  EXPECT_EQ(start_on(1, receive).get(), 4);
  EXPECT_EQ(send.get(), ncclSuccess);
  EXPECT_GE(increase_in(&Counts::nccl_device_bytes), 16U << 20);
}

TEST_F(BareNccl, AGraphBlocksFinalizingItsCommunicator) {
  std::array<cudaGraphExec_t, kRanks> graphs{};
  on_both([&](int rank) {
    const DeviceArray<float> values(kCount, 1);
    cudaStream_t stream = nullptr;
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t& executable = graphs.at(static_cast<std::size_t>(rank));
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    EXPECT_EQ(ncclAllReduce(values.data(), values.data(), kCount, ncclFloat32, ncclSum, communicator(rank), stream),
              ncclSuccess);
    ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    cudaGraphInstantiate(&executable, graph, 0);
    cudaGraphDestroy(graph);
    for (int replay = 0; replay < 3; ++replay) cudaGraphLaunch(executable, stream);
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
    EXPECT_EQ(*values.data(), 8);
  });
  EXPECT_EQ(increase_in(&Counts::nccl_launches), 1U);
  auto finalize = start_on(0, [&](int rank) { return ncclCommFinalize(communicator(rank)); });
  EXPECT_TRUE(stays_blocked(finalize));
  for (cudaGraphExec_t executable : graphs) cudaGraphExecDestroy(executable);
  EXPECT_EQ(start_on(1, [&](int rank) { return ncclCommFinalize(communicator(rank)); }).get(), ncclSuccess);
  EXPECT_EQ(finalize.get(), ncclSuccess);
}

TEST(BareNcclStartUp, RejectsTwoRanksOnOneGpu) {
  const Setting reject(reject_shared_gpus, true);
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  on_both([&](int rank) {
    cudaSetDevice(0);
    ncclComm_t communicator = nullptr;
    EXPECT_EQ(ncclCommInitRank(&communicator, kRanks, id, rank), ncclInvalidUsage);
    ncclCommAbort(communicator);
  });
  EXPECT_NE(std::string_view(ncclGetLastError(nullptr)).find("GPU"), std::string_view::npos);
}

/// These tests run only on the model, because NVIDIA's library shows these faults only in other versions or with more
/// ranks.
class ModelledWindow : public BareNccl {
 protected:
  void SetUp() override {
    if (real_nccl()) GTEST_SKIP() << "only for the model";
  }

  template <class T>
  ncclWindow_t open_window(int rank, const DeviceArray<T>& memory) {
    ncclWindow_t window = nullptr;
    EXPECT_EQ(ncclCommWindowRegister(communicator(rank), memory.data(), kCount * sizeof(T), &window, 0), ncclSuccess);
    return window;
  }
};

TEST_F(ModelledWindow, IsNullWithoutSymmetricMemory) {
  const Setting symmetric(symmetric_memory, false);
  on_both([&](int rank) { EXPECT_EQ(open_window(rank, DeviceArray<float>(kCount, 0)), nullptr); });
  EXPECT_EQ(increase_in(&Counts::windows), 0U);
}

TEST_F(ModelledWindow, DropsAnAverage) {
  on_both([&](int rank) {
    const DeviceArray<float> values(kCount, static_cast<float>(rank));
    open_window(rank, values);
    EXPECT_EQ(sum(rank, values.data(), ncclFloat32, ncclAvg), ncclSuccess);
    cudaDeviceSynchronize();
    EXPECT_EQ(*values.data(), static_cast<float>(rank));
  });
}

TEST_F(ModelledWindow, OfDoublesBlocksEachLaunchInSpiteOfAnAbort) {
  const std::array<DeviceArray<double>, kRanks> values{{{kCount, 1}, {kCount, 2}}};
  const auto launch = [&](int rank) {
    return sum(rank, values.at(static_cast<std::size_t>(rank)).data(), ncclFloat64);
  };
  on_both([&](int rank) {
    open_window(rank, values.at(static_cast<std::size_t>(rank)));
    launch(rank);
  });
  auto second = start_on(0, launch);
  EXPECT_TRUE(stays_blocked(second));
  ncclGroupStart();
  ncclCommAbort(communicator(0));
  EXPECT_TRUE(stays_blocked(second));
  start_on(1, launch).get();
  second.get();
  ncclGroupEnd();
  communicator(0) = nullptr;
  on_both([](int) { cudaDeviceSynchronize(); });
}

TEST(ModelledVersion, CallingAFunctionThatItLacksEndsTheProcess) {
  if (real_nccl()) GTEST_SKIP() << "only for the model";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Setting old(nccl_version, 22605);
  EXPECT_DEATH(ncclCommWindowDeregister(nullptr, nullptr), "this version of NCCL does not have");
}

}  // namespace
}  // namespace gradsync::sim
