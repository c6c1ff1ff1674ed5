// A property test: for any parameters, any options and any order of hooks on each rank, the results equal the
// reference.
#include <rapidcheck.h>

#include <algorithm>
#include <random>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

struct Script {
  std::vector<Parameter> parameters;
  ReducerOptions options;
  /// For each pass, whether it is synchronised.
  std::vector<bool> passes;
  std::uint64_t seed = 0;

  /// Returns the order in which the hooks fire on `rank` in `pass`.
  [[nodiscard]] std::vector<ParameterId> hooks(std::size_t pass, std::size_t rank) const {
    std::mt19937_64 random(seed + (pass * 1000) + rank);
    std::vector<ParameterId> order;
    for (ParameterId id = 0; id < parameters.size(); ++id) {
      const bool optional = options.find_unused_parameters || !passes[pass];
      if (optional && random() % 2 == 0) continue;
      order.insert(order.end(), 1 + (random() % static_cast<std::size_t>(std::abs(parameters[id].hooks))), id);
    }
    std::ranges::shuffle(order, random);
    return order;
  }
};

template <class T>
T between(T least, T most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

Script draw_script() {
  Script script;
  script.parameters.resize(between<std::size_t>(1, 10));
  for (Parameter& parameter : script.parameters) {
    parameter = {.shape = {*rc::gen::element(0, 1, 3, 64, 257, 1500)},
                 .dtype = kFloats.at(between<std::size_t>(0, 3)),
                 .hooks = *rc::gen::element(1, 1, 1, 2, 3, kUnknownHooks)};
  }
  script.options = {.storage = kStorages.at(between<std::size_t>(0, 2)),
                    .find_unused_parameters = *rc::gen::arbitrary<bool>(),
                    .deterministic = *rc::gen::arbitrary<bool>(),
                    .overlap = between(0, 3) < 3,
                    .first_bucket_bytes = between<std::size_t>(1, 1000),
                    .bucket_bytes = between<std::size_t>(1, 8000)};
  script.passes = *rc::gen::container<std::vector<bool>>(between<std::size_t>(1, 4), rc::gen::arbitrary<bool>());
  script.passes.push_back(true);
  script.seed = *rc::gen::noShrink(rc::gen::arbitrary<std::uint32_t>());
  return script;
}

class HookOrders : public OnEveryRank {
 protected:
  /// The ranks' gradients, indexed by parameter and then by rank. A parameter that no rank has used has no entries.
  using Window = std::vector<std::vector<Values>>;

  static std::string check(const Script& script, const Backward& backward, const Step& step, const Window& window) {
    std::string wrong;
    for (ParameterId id = 0; id < window.size(); ++id) {
      if (step.used(id) == window[id].empty()) wrong += "`used` is wrong. ";
      if (window[id].empty()) continue;
      wrong += is_reduction(backward.result(step, id), window[id], script.parameters[id].dtype, {.op = ReduceOp::mean},
                            exact() || script.options.deterministic)
                   .message();
    }
    return wrong;
  }

  /// Runs the script, and returns a description of what is wrong on this rank, or an empty string.
  std::string run_script(const Script& script) {
    Backward backward(group(), machine(), script.parameters, script.options);
    std::string wrong;
    bool buckets_rebuilt = false;
    Window window(script.parameters.size());
    for (std::size_t pass = 0; pass < script.passes.size(); ++pass) {
      backward->begin({.sync = script.passes[pass]});
      for (std::size_t rank = 0; rank < ranks_; ++rank) {
        std::uint64_t seed = script.seed + (pass << 20) + (rank << 10);
        for (const ParameterId id : script.hooks(pass, rank)) {
          const Buffer gradient = backward.gradient(id);
          window[id].resize(ranks_, Values(gradient.count));
          window[id][rank] = random_values(++seed, gradient.count, gradient.dtype);
          if (rank == self_) backward.produce(id, window[id][rank]);
        }
      }
      const Step step = backward->finish();
      if (!script.passes[pass]) continue;
      wrong += check(script, backward, step, std::exchange(window, Window(window.size())));
      const std::size_t expected = backward->plan().buckets.size() + (script.options.find_unused_parameters ? 1 : 0);
      if (buckets_rebuilt && size_ > 1 && step.collectives() != expected)
        wrong += "The number of collectives is wrong. ";
      buckets_rebuilt = true;
    }
    return wrong;
  }
};

// All ranks use the same seed and share their results, so RapidCheck generates and shrinks the same cases on each.
TEST_P(HookOrders, NeverChangeTheResult) {
  const rc::detail::TestParams parameters{.seed = 1, .maxSuccess = GetParam().on_device ? 12 : 40};
  const auto result = rc::detail::checkTestable(
      [&] {
        std::string wrong;
        for (const std::string& part : world::gather(run_script(draw_script()))) wrong += part;
        RC_ASSERT(wrong.empty());
      },
      rc::detail::TestMetadata{}, parameters);
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << report.str();
}

GRADSYNC_RUN_ON(HookOrders, all_setups());

}  // namespace
}  // namespace gradsync::test
