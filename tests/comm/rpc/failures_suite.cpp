#include <unistd.h>

#include <csignal>
#include <thread>

#include "tests/comm/rpc/workers.hpp"

namespace gradsync::test {
namespace {

class BackwardFailures : public Workers {
 protected:
  static constexpr auto kLimit = 2s;

  /// The forward pass goes from worker 0 through 1 to 2. `fault` is called in the backward of worker `victim`.
  void prepare(int victim, const std::function<void()>& fault) {
    agent().handle("layer", [this, victim, fault](const Request& request) {
      const Tensor& x = request.tensors[0];
      const Tensor y = rank_ == 2 ? x : remote(rank_ + 1, "layer", x);
      return Message{.tensors = {scale(y, 2, rank_ == victim ? fault : nullptr)}};
    });
  }

  void run_pass() {
    const Context context(engine());
    const Tensor y = remote(0, "layer", parameter({1}));
    began_ = std::chrono::steady_clock::now();
    backward(context, y, 1, {.timeout = kLimit});
  }

  /// The margin allows for a busy machine, and for a coordinator that is itself stuck past the limit.
  [[nodiscard]] bool ended_in_time() const { return std::chrono::steady_clock::now() < began_ + kLimit + 900ms; }

  void expect_that_it_works_again() {
    const Tensor x = parameter({1});
    const Context context(engine());
    backward(context, remote(2, "echo", remote(1, "echo", x)));
    EXPECT_EQ(gradient_of(x), Values{1});
  }

 private:
  std::chrono::steady_clock::time_point began_;
};

TEST_P(BackwardFailures, NameAWorkerThatThrows) {
  for (const int victim : {0, 1, 2}) {
    open({});
    prepare(victim, [] { throw std::runtime_error("out of memory"); });
    run_on_rank_0([&] {
      const std::string words = R"(in "scale" on worker "w)" + std::to_string(victim);
      EXPECT_TRUE(fails_on(victim, [&] { run_pass(); }, {words, "out of memory"}));
      EXPECT_TRUE(ended_in_time());
      expect_that_it_works_again();
    });
  }
}

TEST_P(BackwardFailures, LeaveNoPartialGradientToBeRead) {
  prepare(1, [] { throw std::runtime_error("out of memory"); });
  run_on_rank_0([&] {
    const Tensor x = parameter({1});
    const Context context(engine());
    backward(context, x);
    EXPECT_TRUE(fails_on(1, [&] { backward(context, remote(1, "layer", x)); }));
    EXPECT_TRUE(throws<UsageError>([&] { gradient_of(x); }, {"its gradients are incomplete"}));
  });
}

TEST_P(BackwardFailures, NameAWorkerThatIsStuckInANode) {
  for (const int victim : {0, 2}) {
    open({});
    prepare(victim, [] { std::this_thread::sleep_for(kLimit + 200ms); });
    run_on_rank_0([&] {
      EXPECT_TRUE(fails_on<CallTimeout>(victim, [&] { run_pass(); }, {"is in the backward of \"scale\""}));
      EXPECT_TRUE(ended_in_time());
      expect_that_it_works_again();
    });
  }
}

TEST_P(BackwardFailures, APassThatEndsJustBeforeItsDeadlineSucceeds) {
  prepare(2, [] { std::this_thread::sleep_for(kLimit - 490ms); });
  run_on_rank_0([&] { EXPECT_NO_THROW(run_pass()); });
}

TEST_P(BackwardFailures, NameAWorkerThatIsSuspended) {
  const pid_t victim = pid_of(2);
  prepare(2, [] { raise(SIGSTOP); });
  run_on_rank_0([&] {
    EXPECT_TRUE(fails_on<CallTimeout>(2, [&] { run_pass(); }, {"worker \"w2\" (rank 2) does not answer"}));
    EXPECT_TRUE(ended_in_time());
    kill(victim, SIGCONT);
    expect_that_it_works_again();
  });
}

TEST_P(BackwardFailures, ReachingACallMadeOutsideTheContextIsAnError) {
  run_on_rank_0([&] {
    Tensor y = remote(1, "echo", parameter({1}));
    const Context context(engine());
    EXPECT_TRUE(fails_on(0, [&] { backward(context, remote(2, "echo", y)); }, {"\"w1\"", "outside any context"}));
    y.edge = {};
    EXPECT_TRUE(throws<UsageError>([&] { backward(context, y); }, {"root 0 has no edge"}));
    EXPECT_TRUE(
        throws<UsageError>([&] { autograd::backward(context, {{parameter({1, 2})}}); }, {"gradient must be given"}));
  });
}

TEST_P(BackwardFailures, NameANodeThatReturnsInvalidGradients) {
  struct Fixed final : autograd::Node {
    Fixed(const Tensor& input, Gradients given)
        : Node("fixed", {input.edge}, {input.buffer.device}), results(std::move(given)) {}
    Gradients backward(Gradients /*outputs*/) override { return results; }
    Gradients results;
  };
  run_on_rank_0([&] {
    const std::vector<std::pair<Gradients, const char*>> cases{{{}, "0 gradients for 1 inputs"},
                                                               {{tensor({1, 2})}, "has 2 of f32"},
                                                               {{tensor({1}, {}, DType::f16)}, "has 1 of f16"},
                                                               {{Tensor{tensor({1}).buffer}}, "no owner"}};
    for (const auto& [results, words] : cases) {
      const Context context(engine());
      Tensor y = remote(1, "echo", parameter({1}));
      y.edge = {std::make_shared<Fixed>(y, results)};
      EXPECT_TRUE(fails_on(0, [&] { backward(context, y); }, {words}));
    }
  });
}

TEST(Engines, MustBeOnEveryWorkerThatIsCalledInAContext) {
  rpc::Agent agent = rpc::make_agent(MPI_COMM_WORLD);
  agent.handle("nothing", [](const Request&) { return Message(); });
  if (world::rank() != 0) return;
  const autograd::Engine engine(agent);
  const Context context(engine);
  EXPECT_TRUE(fails_on(1, [&] { agent.call(1, "nothing"); }, {"rank 1", "no autograd::Engine"}));
}

GRADSYNC_RUN_WITH_WORKERS(BackwardFailures, false, true);

}  // namespace
}  // namespace gradsync::test
