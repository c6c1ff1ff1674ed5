// Tests the ways in which the simulated device blocks the host, which the library's tests rely on.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <future>

#include "tests/sim/capture.hpp"
#include "tests/sim/state.hpp"
#include "tests/sim/test_support.hpp"

namespace gradsync::sim {
namespace {

class SimulatedDevice : public testing::Test {
 protected:
  SimulatedDevice() {
    for (cudaStream_t* stream : {&stream_, &other_stream_}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
  }

  ~SimulatedDevice() override {
    released_ = true;
    cudaDeviceSynchronize();
    for (cudaStream_t stream : {stream_, other_stream_}) cudaStreamDestroy(stream);
  }

  void block_stream() {
    submit(stream_, [this] { return released_.load(); });
  }

  cudaStream_t stream_ = nullptr;
  cudaStream_t other_stream_ = nullptr;
  std::atomic<bool> released_ = false;
};

TEST_F(SimulatedDevice, AFullQueueBlocksItsCallerAndOtherThreads) {
  const Setting depth(launch_queue_depth, 3);
  for (int task = 0; task < 3; ++task) block_stream();
  auto fourth = std::async(std::launch::async, [&] { block_stream(); });
  EXPECT_TRUE(stays_blocked(fourth));
  auto query = std::async(std::launch::async, [&] { return cudaStreamQuery(other_stream_); });
  EXPECT_TRUE(stays_blocked(query));
  released_ = true;
  EXPECT_EQ(query.get(), cudaSuccess);
}

TEST_F(SimulatedDevice, ABlockedHostFunctionBlocksThoseOfOtherStreams) {
  std::promise<void> entered;
  std::function<void()> block = [&] {
    entered.set_value();
    while (!released_) nap();
  };
  cudaLaunchHostFunc(stream_, [](void* body) { (*static_cast<std::function<void()>*>(body))(); }, &block);
  entered.get_future().wait();
  cudaLaunchHostFunc(other_stream_, [](void*) {}, nullptr);
  auto wait = std::async(std::launch::async, cudaStreamSynchronize, other_stream_);
  EXPECT_TRUE(stays_blocked(wait));
  released_ = true;
  cudaDeviceSynchronize();
}

TEST_F(SimulatedDevice, AStreamWritesAWordAfterItsEarlierWork) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuStreamWriteValue32", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuStreamWriteValue32", &function, cudaEnableDefault);
#endif
  const DeviceArray<cuuint32_t> word(1, 0);
  block_stream();
  reinterpret_cast<decltype(&cuStreamWriteValue32)>(function)(stream_, reinterpret_cast<CUdeviceptr>(word.data()), 7,
                                                              0);
  auto poll = std::async(std::launch::async, [&] {
    while (std::atomic_ref(*word.data()).load(std::memory_order_acquire) != 7) nap();
  });
  EXPECT_TRUE(stays_blocked(poll));
  released_ = true;
}

}  // namespace
}  // namespace gradsync::sim
