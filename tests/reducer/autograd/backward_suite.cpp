#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <thread>

#include "reducer/autograd/ordered_sum.hpp"
#include "tests/comm/rpc/workers.hpp"

namespace gradsync::test {
namespace {

using Backward = Workers;

TEST_P(Backward, ReachesARemoteParameterThoughNoArgumentNeededAGradient) {
  const Tensor weight = parameter({1, 2});
  agent().handle("weight", [&](const Request&) { return Message{.tensors = {weight}}; });
  serve_gradient(weight);
  run_on_rank_0([&] {
    const Context context(engine());
    const Tensor fetched = remote(1, "weight");
    EXPECT_EQ(read(fetched), (Values{1, 2}));
    backward(context, scale(fetched, 3));
    EXPECT_EQ(gradient_on(1), (Values{3, 3}));
    backward(context, fetched, 2);
    EXPECT_EQ(gradient_on(1), (Values{5, 5}));
  });
}

TEST_P(Backward, SumsRepeatedUsesRunsEachNodeOnceAndSkipsUnusedResults) {
  std::atomic<int> runs = 0;
  agent().handle("triple", [&](const Request& request) {
    return Message{.tensors = {scale(request.tensors[0], 3, [&] { ++runs; })}};
  });
  run_on_rank_0([&] {
    const Tensor x = parameter({1});
    const Context context(engine());
    remote(2, "triple", x);
    const rpc::Future never_read = agent().call_async(2, "triple", {.tensors = {x}});
    const rpc::Future read_twice = agent().call_async(1, "triple", {.tensors = {x}});
    const Tensor y = read_twice.get().tensors[0];
    autograd::backward(context, {{add(add(y, scale(y, 10)), add(x, read_twice.get().tensors[0]))}});
    EXPECT_EQ(gradient_of(x), Values{37});
  });
  EXPECT_EQ(runs, rank_ == 1 ? 1 : 0);
}

// Every operation is linear. With x and the three weights as unit vectors, the result lists their derivatives.
TEST_P(Backward, AgreesWithTheForwardPassOnRandomProgramsOfSeveralThreadsAndWorkers) {
  Values unit(4);
  unit[static_cast<std::size_t>(rank_) + 1] = 1;
  const Tensor weight = parameter(unit);
  const auto program = [&](unsigned seed, int depth, const Tensor& x) {
    std::mt19937 random(seed);
    std::vector<Tensor> values{x, weight};
    const auto any = [&] { return values[random() % values.size()]; };
    for (int step = 0; step < 4; ++step) {
      const Tensor last = values.back();
      if (const auto choice = random() % 4; choice == 0) {
        values.push_back(scale(any(), -2));
      } else if (choice == 1 || depth == 0) {
        values.push_back(add(last, any()));
      } else {
        const std::string rest = std::to_string(depth - 1) + std::to_string(random());
        const Message request{rest, {any()}};
        values.push_back(agent().call(static_cast<int>(random() % 3), "program", request).tensors.at(0));
      }
    }
    return add(values.back(), any());
  };
  agent().handle("program", [&](const Request& request) {
    const auto seed = static_cast<unsigned>(std::stoul(request.bytes.substr(1)));
    return Message{.tensors = {program(seed, request.bytes[0] - '0', request.tensors[0])}};
  });
  serve_gradient(weight);

  const Tensor x = parameter({1, 0, 0, 0});
  const auto check = [&, stream = current_stream(device_)](unsigned first_seed) {
    const StreamGuard guard(device_, stream);
    for (unsigned seed = first_seed; seed < first_seed + 6; ++seed) {
      const Context context(engine());
      const Tensor y = program(seed, 2, x);
      backward(context, y);
      Values derivatives;
      for (const Values& gradient : {gradient_of(x), gradient_on(0), gradient_on(1), gradient_on(2)}) {
        derivatives.push_back(gradient.empty() ? 0 : gradient[3]);
      }
      EXPECT_EQ(derivatives, read(y)) << "seed " << seed;
    }
  };
  std::jthread other(check, 100 * rank_);
  check((100 * static_cast<unsigned>(rank_)) + 50);
  other.join();
  agent().shutdown();
}

TEST_P(Backward, GivesTheSameSumInWhateverOrderTheGradientsArrive) {
  // In f32, these sum to 1 if the first two are added first, and otherwise to 0.
  const Values factors{1e8, -1e8, 1};
  agent().handle("late", [&](const Request& request) {
    const auto delay = 15ms * std::stoi(request.bytes);
    const double factor = factors[static_cast<std::size_t>(rank_)];
    return Message{.tensors = {scale(request.tensors[0], factor, [delay] { std::this_thread::sleep_for(delay); })}};
  });
  run_on_rank_0([&] {
    const Tensor x = parameter({1});
    // The gradients are summed at the leaf, or on the worker whose one reply was read three times.
    for (const bool at_leaf : {true, false}) {
      std::set<Values> sums;
      for (std::array<int, 3> places{0, 1, 2}; std::ranges::next_permutation(places).found;) {
        const Context context(engine());
        const rpc::Future shared = agent().call_async(1, "echo", {.tensors = {x}});
        std::vector<autograd::Root> roots;
        for (int worker = 0; const int place : places) {
          const Tensor input = at_leaf ? x : shared.get().tensors.at(0);
          roots.push_back({agent().call(worker++, "late", {std::to_string(place), {input}}).tensors.at(0)});
        }
        autograd::backward(context, roots);
        sums.insert(gradient_of(x));
      }
      EXPECT_EQ(sums.size(), 1);
    }
  });
}

TEST(OrderedSums, HaveEveryTermOnceAndTheSameBitsInEveryOrder) {
  detail::remote::DeviceContexts devices(1s);
  const autograd::Edge leaf = autograd::leaf("x");
  const auto sum_of = [&](const std::vector<float>& values, const std::vector<std::size_t>& order) {
    detail::remote::OrderedSum sum;
    for (std::size_t i = 0; i < values.size(); ++i) sum.expect();
    for (const std::size_t number : order) {
      const auto value = std::make_shared<float>(values[number]);
      sum.add(number, number == 2 ? std::nullopt : std::optional(Tensor{{value.get(), 1}, value}), *leaf.node, devices);
    }
    return *static_cast<const float*>(sum.take().value_or(Tensor()).buffer.data);
  };
  std::mt19937 random(1);
  std::vector<float> bits;
  std::vector<float> reals;
  for (std::vector<std::size_t> order; order.size() < 20;) {
    bits.push_back(static_cast<float>(1 << order.size()));
    reals.push_back(std::normal_distribution<float>()(random));
    order.push_back(order.size());
    const float expected = sum_of(reals, order);
    for (int trial = 0; trial < 20; ++trial) {
      std::ranges::shuffle(order, random);
      EXPECT_EQ(sum_of(reals, order), expected);
      EXPECT_EQ(sum_of(bits, order), static_cast<float>(((1 << order.size()) - 1) & ~4));
    }
  }
}

TEST_P(Backward, CarriesAnAbsentGradientAcrossACall) {
  struct Stop final : autograd::Node {
    using Node::Node;
    Gradients backward(Gradients /*outputs*/) override { return Gradients(1); }
  };
  agent().handle("fail", [&](const Request& request) {
    return Message{.tensors = {scale(request.tensors[0], 2, [] { FAIL(); })}};
  });
  run_on_rank_0([&] {
    const Tensor x = parameter({1});
    const Context context(engine());
    Tensor y = remote(1, "fail", x);
    y.edge = {std::make_shared<Stop>("stop", std::vector{y.edge})};
    backward(context, y);
    EXPECT_EQ(gradient_of(x), Values());
  });
}

TEST_P(Backward, FiresAReducersHooksWhileEarlierLayersAreStillToCome) {
  // Workers 1 and 2 are replicas of a stage with two layers.
  const auto pair = make_mpi_group(MPI_COMM_WORLD, {GetParam() ? std::optional(device_.index()) : std::nullopt})
                        .split(rank_ == 0 ? -1 : 0);
  if (!pair) return agent().shutdown();
  Reducer reducer(*pair, {{.name = "first", .shape = {1}, .hooks = 2}, {.name = "last", .shape = {1}, .hooks = 2}},
                  {.first_bucket_bytes = 1, .bucket_bytes = 1, .record_timings = true});
  Tensor first = tensor({1});
  Tensor last = tensor({1});
  first.edge = autograd::leaf(reducer, 0);
  last.edge = autograd::leaf(reducer, 1);
  EXPECT_EQ(autograd::leaf(reducer, 1).node, last.edge.node);
  agent().handle("stage", [&](const Request&) {
    return Message{.tensors = {add(scale(first, 10, [] { std::this_thread::sleep_for(100ms); }), last)}};
  });

  reducer.begin();
  pair->barrier();
  for (const double seed : {1, 2}) {
    const Context context(engine());
    backward(context, remote(3 - rank_, "stage"), seed * rank_);
    EXPECT_TRUE(throws<UsageError>([&] { gradient_of(first); }, {"the Reducer's parameter 0"}));
  }
  pair->barrier();
  const Step step = reducer.finish();
  const auto mean = [&](ParameterId id) { return read({{step.gradient(id).data, 1, DType::f32, device_}}); };
  EXPECT_EQ(mean(0), Values{45});
  EXPECT_EQ(mean(1), Values{4.5});
  EXPECT_LT(step.timings()[0].launched_us + 90e3, step.timings()[1].launched_us);
  agent().shutdown();
}

TEST(Nodes, InALongChainAreDestroyedWithoutRecursion) {
  struct Link final : autograd::Node {
    explicit Link(const autograd::Edge& input) : Node("link", {input}), saved(input) {}
    Gradients backward(Gradients outputs) override { return outputs; }
    autograd::Edge saved;
  };
  autograd::Edge end = autograd::leaf("start");
  const std::weak_ptr<autograd::Node> start = end.node;
  for (int i = 0; i < 200'000; ++i) end = {std::make_shared<Link>(end)};
  end = {};
  EXPECT_TRUE(start.expired());
}

GRADSYNC_RUN_WITH_WORKERS(Backward, false, true);

}  // namespace
}  // namespace gradsync::test
