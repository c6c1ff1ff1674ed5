// The fixture of the RPC and autograd tests: three workers, and a small autograd with the operations scale and add.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <vector>

#include <gradsync/autograd.hpp>
#include <gradsync/rpc_mpi.hpp>

#include "tests/harness/world.hpp"
#include "tests/support/machine.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {

using namespace std::chrono_literals;
using autograd::Context;
using autograd::Gradients;
using rpc::CallError;
using rpc::CallTimeout;
using rpc::Message;
using rpc::Request;
using rpc::Tensor;

/// Polls `ready`, and returns whether it became true within 20 seconds.
bool eventually(const std::function<bool()>& ready);

Message echo(const Request& request);

/// Collective. Returns the process id of `rank`.
pid_t pid_of(int rank);
/// Returns whether all threads of the process have been stopped by a signal.
bool is_stopped(pid_t process);

/// Filters the values of `Workers`' parameter down to those that can run here; true needs a GPU.
std::vector<bool> runnable_placements(std::initializer_list<bool> on_device);

/// Like `throws`, and the error must blame `worker`.
template <class Expected = CallError, class Call>
testing::AssertionResult fails_on(int worker, Call call, std::initializer_list<std::string_view> words = {}) {
  int blamed = -1;
  const auto noting = [&] {
    try {
      call();
    } catch (const CallError& error) {
      blamed = error.worker();
      throw;
    }
  };
  if (const testing::AssertionResult result = throws<Expected>(noting, words); !result) return result;
  return blamed == worker ? testing::AssertionSuccess() : testing::AssertionFailure() << "it blames worker " << blamed;
}

/// The parameter says whether tensors are on a GPU. Each rank has its own if there are enough, with device maps between
/// them. The workers are named "w0" to "w2", and all have the handler "echo".
class Workers : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override;
  void TearDown() override;

  /// Collective. Replaces the agent.
  void open(rpc::AgentOptions options);
  /// Collective. Runs `script` on rank 0 while the others serve, and then shuts down.
  void run_on_rank_0(const std::function<void()>& script);

  static Device device_of(int rank);
  /// Returns the device's test helper. The first call gives the device a current stream of its own.
  Machine& machine(Device device);
  rpc::Agent& agent() { return *agent_; }
  autograd::Engine& engine() { return *engine_; }

  Tensor tensor(const Values& values, std::optional<Device> device = {}, DType dtype = DType::f32);
  Tensor parameter(const Values& values, std::optional<Device> device = {});
  static Values read(const Tensor& tensor);
  /// Returns the parameter's gradient in the current context, or an empty list if it has none.
  Values gradient_of(const Tensor& parameter);
  /// Registers the handler "gradient", which returns the parameter's gradient in the caller's context.
  void serve_gradient(const Tensor& parameter);
  Values gradient_on(int worker);

  /// `in_backward` is called first in the node's backward.
  Tensor scale(const Tensor& x, double factor, std::function<void()> in_backward = {});
  Tensor add(const Tensor& a, const Tensor& b);
  /// Calls a handler with one tensor, or none, and returns the first of its reply.
  Tensor remote(int worker, std::string_view handler, std::optional<Tensor> x = {});
  /// Runs backward from `root`, whose gradient is `seed` in every element.
  void backward(const Context& context, const Tensor& root, double seed = 1,
                const autograd::BackwardOptions& options = {});

  const int rank_ = world::rank();
  const Device device_ = device_of(rank_);

 private:
  Tensor scaled(const Tensor& x, double factor);

  std::list<std::pair<Device, Machine>> machines_;
  std::unique_ptr<rpc::Agent> agent_;
  std::unique_ptr<autograd::Engine> engine_;
};

}  // namespace gradsync::test

#define GRADSYNC_RUN_WITH_WORKERS(suite, ...)                                                                \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(suite);                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(::gradsync::test::runnable_placements({__VA_ARGS__})), \
                           [](const auto& setup) { return setup.param ? "device" : "host"; })
