// Tests <gradsync/torch.hpp> on two ranks. Every rank can compute every rank's gradient with a module that is not
// wrapped, which gives the expected mean without any communication.
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <cmath>
#include <map>
#include <sstream>

#include <gradsync/torch.hpp>

namespace {

using gradsync::DataParallelOptions;
using gradsync::DistributedDataParallel;
using gradsync::GroupError;
using gradsync::UsageError;
using torch::Tensor;

int rank() { return gradsync::launch().rank; }

/// The gradient of each parameter that `forward` is asked to use is `x`, so the ranks' 2 and 4 have the mean 3.
struct Weights : torch::nn::Module {
  Tensor add(const std::string& name, const Tensor& value, bool trainable = true) {
    return register_parameter(name, value, trainable);
  }

  Tensor forward(const Tensor& x, const std::string& names = "ab") {
    Tensor loss = x * 0;
    for (const char name : names) loss = loss + (named_parameters()[std::string(1, name)] * x).sum();
    return loss;
  }

  Tensor a = add("a", torch::full({3}, 1.0 + rank()));
  Tensor b = add("b", torch::full({2, 2}, 5.0 + rank()));
};

Tensor own_input() { return torch::scalar_tensor(2.0 + (2 * rank())).requires_grad_(); }

auto wrap(const DataParallelOptions& options = {}) {
  return DistributedDataParallel(std::make_shared<Weights>(), options);
}

testing::AssertionResult is_all(const Tensor& tensor, double value) {
  if (tensor.defined() && tensor.eq(value).all().item<bool>()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << tensor << " is not all " << value;
}

template <class Error>
testing::AssertionResult throws(const std::string& words, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "it threw: " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

/// Runs `call` on a wrapper whose group it will fail. A faster rank's failure can reach this one in any call, even in
/// the constructor, so only an error's words are certain, and not its type or where it is thrown.
template <class Call>
testing::AssertionResult fails(const std::string& words, const Call& call, const DataParallelOptions& options = {}) {
  return throws<gradsync::Error>(words, [&] {
    auto model = wrap(options);
    call(model);
  });
}

/// Recomputes a part of the forward pass in a nested backward pass, as reentrant checkpointing does.
struct Recompute : torch::autograd::Function<Recompute> {
  static inline std::function<Tensor(const Tensor&)> part;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return part(x);
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context, const std::vector<Tensor>& incoming) {
    const torch::AutoGradMode grad_mode(true);
    const Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    part(x).backward(incoming[0]);
    return {x.grad()};
  }
};

/// The parameter is `gradient_as_bucket_view`.
class Gradients : public testing::TestWithParam<bool> {
 protected:
  static DataParallelOptions options(const gradsync::ReducerOptions& reducer = {}) {
    return {.gradient_as_bucket_view = GetParam(), .reducer = reducer};
  }
};
INSTANTIATE_TEST_SUITE_P(AsView, Gradients, testing::Bool());

TEST_P(Gradients, AreThoseOfTheWholeBatchAfterEitherZeroGrad) {
  const auto make = [](int seed) {
    torch::manual_seed(seed);
    return torch::nn::Sequential(torch::nn::Linear(4, 3), torch::nn::Linear(3, 2));
  };
  auto alone = make(0);
  auto model = DistributedDataParallel(make(rank()), options({.first_bucket_bytes = 1, .bucket_bytes = 1}));
  torch::optim::SGD alone_optimizer(alone->parameters(), 0.1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  torch::manual_seed(7);
  for (int step = 0; step < 8; ++step) {
    const Tensor batch = torch::randn({6, 4});
    step < 4 ? optimizer.zero_grad(step % 2 == 0) : model->zero_grad(step % 2 == 0);
    model(batch.chunk(2)[rank()]).square().mean().backward();
    optimizer.step();
    alone_optimizer.zero_grad();
    alone->forward(batch).square().mean().backward();
    alone_optimizer.step();
  }
  for (std::size_t i = 0; i < 4; ++i)
    EXPECT_TRUE(model->parameters()[i].allclose(alone->parameters()[i], 0, 1e-6)) << i;
  model->compare_replicas();
}

TEST_P(Gradients, AccumulateWithAndWithoutNoSync) {
  auto model = wrap(options());
  const Weights& weights = *model->module();
  {
    const auto outer = model->no_sync();
    {
      const auto inner = model->no_sync();
    }
    model(own_input()).backward();
  }
  EXPECT_TRUE(is_all(weights.a.grad(), 2 + (2 * rank())));
  model(own_input(), "a").backward();
  EXPECT_TRUE(is_all(weights.a.grad(), 6));
  EXPECT_TRUE(is_all(weights.b.grad(), 3));
  model(own_input()).backward();
  EXPECT_TRUE(is_all(weights.a.grad(), 9));
}

TEST_P(Gradients, StayUndefinedOnlyIfNoRankUsedThem) {
  auto model = wrap(options({.find_unused_parameters = true}));
  const Weights& weights = *model->module();
  // Rank 1 reaches no parameter at all.
  model(own_input(), rank() == 0 ? "a" : "").backward();
  EXPECT_TRUE(is_all(weights.a.grad(), 1));
  EXPECT_FALSE(weights.b.grad().defined());
  model(own_input(), rank() == 0 ? "b" : "a").backward();
  EXPECT_TRUE(is_all(weights.a.grad(), 1 + 2));
  EXPECT_TRUE(is_all(weights.b.grad(), 1));

  model->zero_grad();
  if (rank() == 1) {
    const auto accumulating = model->no_sync();
    model(own_input(), "b").backward();
  }
  model(own_input(), "").backward();
  EXPECT_FALSE(weights.a.grad().defined());
  EXPECT_TRUE(is_all(weights.b.grad(), 2));
}

TEST_P(Gradients, KeepTheirTypesAndStrides) {
  const auto weights = std::make_shared<Weights>();
  const Tensor pattern = torch::arange(24.0).view({2, 3, 2, 2});
  const std::vector<Tensor> others = {
      weights->add("f64", pattern.to(torch::kDouble) + rank()), weights->add("f16", pattern.to(torch::kHalf) + rank()),
      weights->add("bf16", pattern.to(torch::kBFloat16) + rank()),
      weights->add("channels_last", (pattern + rank()).contiguous(torch::MemoryFormat::ChannelsLast)),
      weights->add("gaps", torch::zeros({2, 3, 2, 4}).slice(3, 0, 4, 2).copy_(pattern + rank()).detach())};
  const Tensor empty = weights->add("empty", torch::zeros({0, 2}));
  auto model = DistributedDataParallel(weights, options());
  for (int step = 0; step < 2; ++step) {
    model->zero_grad();
    Tensor loss = model(own_input()) + empty.sum();
    for (const Tensor& each : others) loss = loss + (each * pattern * own_input()).sum();
    loss.backward();
    for (const Tensor& each : others) {
      EXPECT_TRUE(each.eq(pattern).all().item<bool>());
      EXPECT_TRUE(each.grad().equal((pattern * 3).to(each.scalar_type())));
    }
    EXPECT_EQ(others[3].grad().strides(), others[3].strides());
  }
}

TEST_P(Gradients, AreOverwrittenByTheNextPassOnlyAsViews) {
  auto model = wrap(options());
  model(own_input()).backward();
  const Tensor kept = model->module()->a.grad();
  model->zero_grad();
  model(own_input() * 2).backward();
  EXPECT_TRUE(is_all(kept, GetParam() ? 6 : 3));
}

TEST_P(Gradients, AreNoViewsIfTwoWrappersShareThem) {
  auto first = wrap(options());
  first(own_input()).backward();
  auto second = DistributedDataParallel(first->module(), options());
  second(own_input()).backward();
  const Tensor kept = first->module()->a.grad();
  first->zero_grad();
  first(own_input()).backward();
  EXPECT_TRUE(is_all(kept, 6));
  EXPECT_TRUE(is_all(first->module()->a.grad(), 3));
}

TEST_P(Gradients, OutliveTheWrapperAndAreThenLocal) {
  const auto weights = std::make_shared<Weights>();
  Tensor pending;
  {
    auto model = DistributedDataParallel(weights, options());
    model(own_input()).backward();
    pending = model(own_input());
  }
  pending.backward();
  EXPECT_TRUE(is_all(weights->a.grad(), 3 + 2 + (2 * rank())));
}

TEST_P(Gradients, AreGoneOnAllRanksAfterOneThrowsInBackward) {
  auto model = wrap(options({.first_bucket_bytes = 1, .bucket_bytes = 1}));
  const Weights& weights = *model->module();
  // The hooks of "b" run first, so its bucket is in flight by then.
  weights.a.register_hook([](const Tensor&) {
    if (rank() == 1) throw std::range_error("no memory");
  });
  const Tensor loss = model(own_input());
  const gradsync::ProcessGroup spare = gradsync::init();
  spare.barrier();
  if (rank() == 1) {
    EXPECT_TRUE(throws<std::range_error>("no memory", [&] { loss.backward(); }));
  } else {
    EXPECT_TRUE(throws<GroupError>("rank 1 aborted the group: backward threw", [&] { loss.backward(); }));
  }
  EXPECT_FALSE(weights.a.grad().defined());
  EXPECT_FALSE(weights.b.grad().defined());
  // Rank 1 keeps its wrapper and makes no call until rank 0 is here, so only the exception can have released rank 0.
  spare.barrier();
  EXPECT_TRUE(throws<GroupError>("backward threw", [&] { model(own_input()); }));
}

TEST(Wrapper, BroadcastsBuffersOfEveryKindOnceForEachAveragedPass) {
  const auto weights = std::make_shared<Weights>();
  const Tensor whole = torch::zeros({4});
  std::vector<Tensor> buffers = {whole, whole.slice(0, 1, 3), torch::zeros({4}).slice(0, 0, 4, 2), torch::zeros({1})};
  for (const auto type : {torch::kBool, torch::kShort, torch::kLong, torch::kComplexDouble}) {
    buffers.push_back(torch::zeros({3}, type));
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    weights->register_buffer(std::to_string(i), i == 3 ? buffers[i].expand({5}) : buffers[i]);
  }
  const auto scribble = [&] {
    for (const Tensor& buffer : buffers) buffer.fill_(1 - rank());
  };
  const auto all_are = [&](double value) {
    return std::ranges::all_of(buffers, [&](const Tensor& buffer) { return bool(is_all(buffer, value)); });
  };
  scribble();
  auto model = DistributedDataParallel(weights);
  EXPECT_TRUE(all_are(1));
  model(own_input()).backward();
  scribble();
  model(own_input());
  EXPECT_TRUE(all_are(1));
  scribble();
  if (rank() == 1) model(own_input());
  EXPECT_TRUE(all_are(1 - rank()));

  auto apart = DistributedDataParallel(weights, {.broadcast_buffers = false});
  apart(own_input()).backward();
  apart(own_input());
  EXPECT_TRUE(all_are(1 - rank()));
}

TEST(Wrapper, HandlesTiedAndFrozenParameters) {
  const auto weights = std::make_shared<Weights>();
  weights->add("t", weights->a);
  const Tensor frozen = weights->add("f", torch::full({2}, rank(), torch::kInt), false);
  auto model = DistributedDataParallel(weights);
  model(own_input(), "abtf").backward();
  EXPECT_TRUE(is_all(weights->a.grad(), 6));
  EXPECT_TRUE(is_all(frozen, 0));
  EXPECT_FALSE(frozen.grad().defined());
}

TEST(Wrapper, FollowsChangesToTheModule) {
  for (const bool find_unused : {false, true}) {
    const auto weights = std::make_shared<Weights>();
    weights->b.set_requires_grad(false);
    auto model = DistributedDataParallel(weights, {.reducer = {.find_unused_parameters = find_unused}});
    const auto step = [&](const char* names) {
      model->zero_grad();
      model(own_input(), names).backward();
    };
    step("ab");
    weights->b.set_requires_grad(true);
    weights->a.set_requires_grad(false);
    step("ab");
    EXPECT_FALSE(weights->a.grad().defined());
    EXPECT_TRUE(is_all(weights->b.grad(), 3));

    weights->a.set_requires_grad(true);
    model->to(torch::kDouble);
    model->to(torch::kFloat);
    step("ab");
    EXPECT_TRUE(is_all(weights->a.grad(), 3));
    model->to(torch::kDouble);
    model->zero_grad();
    {
      const auto accumulating = model->no_sync();
      model(own_input(), "ab").backward();
    }
    const Tensor added = weights->add("c", torch::full({1}, 1.0 * rank()));
    model(own_input(), "c").backward();
    EXPECT_TRUE(is_all(weights->a.grad(), 3));
    EXPECT_TRUE(is_all(added, 0));
    EXPECT_TRUE(is_all(added.grad(), 3));
  }
}

TEST(Wrapper, TwoShareOneBackwardPass) {
  auto first = wrap();
  auto second = wrap();
  (first(own_input()) + second(own_input() * 2)).backward();
  EXPECT_TRUE(is_all(first->module()->a.grad(), 3));
  EXPECT_TRUE(is_all(second->module()->a.grad(), 6));
}

TEST(Wrapper, KeepsTheUsersHooks) {
  struct Double : torch::autograd::PostAccumulateGradHook {
    void operator()(const Tensor& parameter) override { parameter.grad().mul_(2); }
  };
  const auto weights = std::make_shared<Weights>();
  torch::autograd::impl::set_post_acc_grad_hooks(weights->a, std::make_unique<Double>());
  auto model = DistributedDataParallel(weights);
  weights->b.register_hook([](const Tensor& gradient) { return gradient.square(); });
  model(own_input()).backward();
  EXPECT_TRUE(is_all(weights->a.grad(), 6));
  EXPECT_TRUE(is_all(weights->b.grad(), 10));
}

TEST(Wrapper, PassesAnyArgumentsAndFindsNestedOutputs) {
  struct Odd : Weights {
    auto forward(std::unique_ptr<Tensor> x, int& calls) {
      ++calls;
      const std::optional<Tensor> loss = Weights::forward(*x, rank() == 0 ? "a" : "");
      return std::tuple(std::string("label"), std::map<int, std::optional<Tensor>>{{1, loss}, {2, std::nullopt}});
    }
    Tensor& first() { return a; }
  };
  auto model = DistributedDataParallel(std::make_shared<Odd>(), {.reducer = {.find_unused_parameters = true}});
  int calls = 0;
  std::get<1>(model->forward(std::make_unique<Tensor>(own_input()), calls))[1].value_or(Tensor()).backward();
  EXPECT_EQ(calls, 1);
  EXPECT_TRUE(is_all(model->module()->a.grad(), 1));
  EXPECT_EQ(&model->call(&Odd::first), &model->module()->a);
  model->call([&](Odd&) { ++calls; });
  EXPECT_EQ(calls, 2);
}

TEST(Wrapper, AveragesAPassThatBypassesItButNotAutogradGrad) {
  auto model = wrap();
  Weights& weights = *model->module();
  if (rank() == 1) {
    EXPECT_TRUE(is_all(torch::autograd::grad({model(own_input())}, {weights.a})[0], 4));
  }
  weights.forward(own_input()).backward();
  EXPECT_TRUE(is_all(weights.a.grad(), 3));
}

TEST(Wrapper, AveragesAGradientPenalty) {
  auto model = wrap();
  const Tensor x = own_input();
  const Tensor slope = torch::autograd::grad({model(x)}, {x}, {}, true, /*create_graph=*/true)[0];
  (slope * x).backward();
  EXPECT_TRUE(is_all(model->module()->a.grad(), 3));
}

TEST(Wrapper, WaitsForTheOutermostOfNestedPasses) {
  auto model = wrap();
  Weights& weights = *model->module();
  Recompute::part = [&](const Tensor& x) { return weights.forward(x, "b"); };
  // The nested pass runs first, and no output of the wrapper has announced the outer one.
  const Tensor outer = weights.forward(own_input(), "a");
  (outer + Recompute::apply(own_input())).backward();
  EXPECT_TRUE(is_all(weights.a.grad(), 3));
  EXPECT_TRUE(is_all(weights.b.grad(), 3));
}

TEST(Wrapper, NestedPassesShareAParameterOnlyWithoutOverlap) {
  const auto twice = [](auto& model) {
    Recompute::part = [&](const Tensor& x) { return model(x); };
    (Recompute::apply(own_input()) + Recompute::apply(own_input())).backward();
    EXPECT_TRUE(is_all(model->module()->a.grad(), 6));
  };
  auto model = wrap({.group = gradsync::init(), .reducer = {.overlap = false}});
  twice(model);
  EXPECT_TRUE(fails("grew after it was sent", twice));
}

TEST(Wrapper, SavesAndLoadsTheModuleAloneAndKeepsItsMode) {
  torch::nn::Linear inner(2, 2);
  inner->eval();
  auto model = DistributedDataParallel(inner);
  EXPECT_FALSE(model->is_training());
  torch::nn::Linear plain(2, 2);
  std::stringstream saved;
  torch::save(model, saved);
  torch::load(plain, saved);
  EXPECT_TRUE(plain->weight.equal(inner->weight));

  plain->weight.detach().fill_(4);
  std::stringstream changed;
  torch::save(plain, changed);
  torch::load(model, changed);
  model(torch::full({2}, own_input().item())).sum().backward();
  EXPECT_TRUE(is_all(inner->weight, 4));
  EXPECT_TRUE(is_all(inner->weight.grad(), 3));
}

TEST(Wrapper, PassesTheReducersOptionsOn) {
  const auto take_largest = [](const gradsync::GradBucket& bucket, const gradsync::ProcessGroup& group) {
    group.allreduce(bucket.buffers, {.op = gradsync::ReduceOp::max}).wait();
  };
  auto model = wrap({.reducer = {.compute_norm = true, .comm_hook = {"largest", take_largest}}});
  EXPECT_FALSE(model->last_step());
  model(own_input()).backward();
  EXPECT_TRUE(is_all(model->module()->a.grad(), 4));
  const auto step = model->last_step();
  EXPECT_DOUBLE_EQ(step ? step->norm().value : 0, std::sqrt(7 * 16));
  EXPECT_TRUE(is_all(model->skip_flag(), 0));
}

TEST(Errors, RejectWhatIsNotSupportedAndLeaveTheGroupUsable) {
  const gradsync::ProcessGroup group = gradsync::init();
  for (const auto& each :
       std::map<std::string, gradsync::ReducerOptions>{{"`storage`", {.storage = gradsync::Storage::staged}},
                                                       {"`op`", {.op = gradsync::ReduceOp::sum}},
                                                       {"`step_agreement`", {.step_agreement = true}},
                                                       {"`sharded`", {.sharded = true}},
                                                       {"`bucket_results`", {.bucket_results = true}}}) {
    EXPECT_TRUE(throws<UsageError>(each.first, [&] { wrap({.group = group, .reducer = each.second}); }));
  }
  for (const Tensor& value : {torch::ones({2}, torch::kComplexFloat), torch::ones({2}).to_sparse(),
                              torch::ones({2}, torch::kMeta), torch::ones({2}).requires_grad_() * 2}) {
    const auto weights = std::make_shared<Weights>();
    weights->add("odd", value);
    EXPECT_TRUE(throws<UsageError>("\"odd\" is", [&] { (void)DistributedDataParallel(weights, {.group = group}); }));
  }
  group.barrier();
}

TEST(Errors, NameATensorWhoseLayoutDiffers) {
  const auto wrap_with = [](const Tensor& own) {
    const auto weights = std::make_shared<Weights>();
    if (own.defined()) weights->register_buffer("own", own);
    (void)DistributedDataParallel(weights);
  };
  const Tensor square = torch::ones({2, 2});
  EXPECT_TRUE(throws<GroupError>("of \"own\"", [&] { wrap_with(rank() == 0 ? square : square.t()); }));
  EXPECT_TRUE(throws<GroupError>("their number", [&] { wrap_with(rank() == 0 ? square : Tensor()); }));
}

TEST(Errors, NameAGradientThatCannotBeAveraged) {
  EXPECT_TRUE(fails("no gradient for \"b\"", [](auto& model) { model(own_input(), "a").backward(); }));
  EXPECT_TRUE(fails("\"b\" is sparse", [](auto& model) {
    torch::embedding(model->module()->b, torch::zeros({1}, torch::kLong), -1, false, /*sparse=*/true).sum().backward();
  }));
  EXPECT_TRUE(fails("\"a\" has a graph", [](auto& model) { model(own_input(), "a").backward({}, true, true); }));
  EXPECT_TRUE(fails("taken the gradient of \"a\" away", [](auto& model) {
    struct Take : torch::autograd::PostAccumulateGradHook {
      void operator()(const Tensor& parameter) override { parameter.mutable_grad().reset(); }
    };
    torch::autograd::impl::set_post_acc_grad_hooks(model->module()->a, std::make_unique<Take>());
    model(own_input()).backward();
  }));
}

TEST(Errors, NameAParameterThatHasDiverged) {
  for (const auto& [bad_step, noticed_in] : {std::pair{1, 2}, {3, 100}}) {
    int step = 0;
    EXPECT_TRUE(fails("diverged: \"b\"", [&, bad = bad_step](auto& model) {
      for (step = 1; step <= 100; ++step) {
        model(own_input()).backward();
        if (step == bad) model->module()->b.detach().add_(rank());
      }
    }));
    EXPECT_EQ(step, noticed_in);
  }
  EXPECT_TRUE(fails("diverged: \"a\"", [](auto& model) {
    model->module()->a.detach().add_(rank());
    model->compare_replicas();
  }));
}

}  // namespace
