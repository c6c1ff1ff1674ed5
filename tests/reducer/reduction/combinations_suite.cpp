// A seeded property test: Reducers with random models and random combinations of all options, against a serial
// reference.
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "comm/base/hash.hpp"
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

constexpr std::size_t kMostRows = 24;

/// All ranks draw the same numbers, so each knows what the others do.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t n) { return below(n) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  /// Returns values from -1 to 1.
  Values values(std::size_t count, DType dtype) {
    Values drawn(count);
    for (double& value : drawn) value = (static_cast<double>(below(2'000'001)) / 1e6) - 1;
    return rounded(drawn, dtype);
  }

 private:
  std::mt19937_64 random_;
};

std::vector<Parameter> draw_parameters(Dice& dice) {
  std::vector<Parameter> parameters(1 + dice.below(6));
  for (Parameter& parameter : parameters) {
    parameter.dtype = dice.pick({DType::f32, DType::f32, DType::f32, DType::bf16, DType::f16, DType::f64});
    parameter.shape = {dice.pick<std::int64_t>({0, 1, 70, 300, 1100})};
    if (!dice.one_in(5)) continue;
    parameter.shape = {dice.pick<std::int64_t>({5, 200}), dice.pick<std::int64_t>({1, 19})};
    parameter.sparse_rows = kMostRows;
  }
  return parameters;
}

ReducerOptions draw_options(Dice& dice) {
  ReducerOptions options{.storage = dice.pick({Storage::views, Storage::inplace, Storage::staged}),
                         .find_unused_parameters = dice.one_in(2),
                         .op = dice.one_in(4) ? ReduceOp::sum : ReduceOp::mean,
                         .deterministic = dice.one_in(2),
                         .overlap = !dice.one_in(4),
                         .copy_back = !dice.one_in(4),
                         .first_bucket_bytes = dice.pick<std::size_t>({1, 3000}),
                         .bucket_bytes = dice.pick<std::size_t>({1, 3000, 1 << 20}),
                         .record_timings = dice.one_in(4),
                         .step_agreement = dice.one_in(2),
                         .sharded = dice.one_in(2),
                         .wire_dtype = dice.pick<std::optional<DType>>(
                             {{}, {}, {}, DType::bf16, DType::f16, DType::f32, DType::i8, DType::i8}),
                         .compute_norm = dice.one_in(2),
                         .shard_rule = dice.pick({ShardRule::elements, ShardRule::whole_parameters}),
                         .bucket_results = dice.one_in(2)};
  options.send_unused_contents = options.storage != Storage::staged && dice.one_in(4);
  if (options.wire_dtype || dice.one_in(2)) return options;
  const ReduceOptions arithmetic{.op = options.op, .deterministic = options.deterministic};
  options.comm_hook = {"plain",
                       [arithmetic, merged = dice.one_in(2)](const GradBucket& bucket, const ProcessGroup& group) {
                         group.allreduce(merged ? bucket.buffers : bucket.gradients, arithmetic);
                       }};
  return options;
}

/// What one rank gives for one parameter in a window of two passes.
struct Given {
  std::array<bool, 2> fires{};
  /// For a sparse parameter, the rows of each pass.
  std::array<Values, 2> indices{};
  std::array<Values, 2> rows{};
  /// The rank's whole gradient, which is dense even if the parameter is not.
  Values total{};
};

Given draw_given(Dice& dice, const Parameter& parameter, bool may_be_unused) {
  Given given{{dice.one_in(3), !dice.one_in(3)}};
  if (!may_be_unused && !given.fires[0]) given.fires[1] = true;
  given.total = Values(element_count(parameter));
  if (parameter.sparse_rows == 0) {
    if (given.fires[0] || given.fires[1]) given.total = dice.values(given.total.size(), parameter.dtype);
    return given;
  }
  const auto width = static_cast<std::size_t>(parameter.shape[1]);
  for (std::size_t pass = 0; pass < 2; ++pass) {
    for (std::size_t left = given.fires.at(pass) ? dice.pick<std::size_t>({0, 3, kMostRows / 2}) : 0; left > 0;
         --left) {
      const std::size_t row = dice.below(static_cast<std::size_t>(parameter.shape[0]));
      given.indices.at(pass).push_back(static_cast<double>(row));
      for (std::size_t at = row * width; const double value : dice.values(width, parameter.dtype)) {
        given.rows.at(pass).push_back(value);
        double& sum = given.total[at++];
        sum = parameter.dtype == DType::f64 ? sum + value : static_cast<float>(sum + value);
      }
    }
  }
  given.total = rounded(given.total, parameter.dtype);
  return given;
}

/// One random Reducer on this rank.
class Trial {
 public:
  Trial(const ProcessGroup& group, Machine& machine, std::uint64_t seed)
      : dice_(seed),
        machine_(machine),
        ranks_(static_cast<std::size_t>(group.size())),
        self_(static_cast<std::size_t>(group.rank())),
        parameters_(draw_parameters(dice_)),
        options_(draw_options(dice_)),
        backward_(group, machine, parameters_, options_),
        always_exact_(group.always_deterministic()) {}

  /// Runs a window and checks it. Returns all results, which must be the same on every rank.
  Values run_window() {
    draw_window();
    if (options_.storage != Storage::staged) backward_->zero_gradients();
    run_backward(0);
    backward_->finish();
    run_backward(1);
    const std::map<ParameterId, Values> early =
        options_.bucket_results ? take_buckets() : std::map<ParameterId, Values>();
    const Step step = abandons_ == self_ ? backward_->abandon() : backward_->finish();
    const bool due = !abandons_ && std::ranges::max(weights_) > 0;
    EXPECT_EQ(step.reduced(), due);
    EXPECT_EQ(early.size(),
              options_.bucket_results && due ? std::ranges::count(parameters_, 0U, &Parameter::sparse_rows) : 0);
    for (const auto& [id, values] : early) EXPECT_TRUE(same(values, own_shard(id, step.gradient(id)))) << id;
    return due ? check_results(step) : Values();
  }

 private:
  void draw_window() {
    weights_.assign(ranks_, 1);
    for (double& weight : weights_) weight = options_.step_agreement ? dice_.pick({0.0, 0.5, 1.0, 1.0, 3.0}) : 1;
    abandons_.reset();
    if (options_.step_agreement && !options_.bucket_results && dice_.one_in(6)) abandons_ = dice_.below(ranks_);
    given_.assign(parameters_.size(), {});
    for (ParameterId id = 0; id < parameters_.size(); ++id) {
      while (given_[id].size() < ranks_)
        given_[id].push_back(draw_given(dice_, parameters_[id], options_.find_unused_parameters));
    }
  }

  // Each rank starts its hooks at another parameter.
  void run_backward(std::size_t pass) {
    backward_->begin({.sync = pass == 1, .weight = pass == 1 ? weights_[self_] : 1});
    for (std::size_t turn = 0; turn < parameters_.size(); ++turn) {
      const ParameterId id = (turn + self_) % parameters_.size();
      const Given& given = given_[id][self_];
      if (!given.fires.at(pass)) continue;
      if (parameters_[id].sparse_rows == 0) {
        backward_.produce(id, given.total);
      } else {
        backward_.produce_rows(id, given.indices.at(pass), given.rows.at(pass));
      }
    }
  }

  Values own_shard(ParameterId id, const Gradient& gradient) {
    const Shard shard = backward_->shard(id);
    return machine_.read(part(as_buffer(gradient), shard.begin, shard.count));
  }

  std::map<ParameterId, Values> take_buckets() {
    std::map<ParameterId, Values> results;
    while (const auto bucket = backward_->next_bucket()) {
      for (std::size_t i = 0; const ParameterId id : bucket->parameters)
        results[id] = own_shard(id, bucket->gradients[i++]);
    }
    return results;
  }

  // Sharded results are gathered as if they were weights, which tests both gathers too.
  Values check_results(const Step& step) {
    std::vector<Buffer> dense;
    dense.reserve(parameters_.size());
    for (ParameterId id = 0; id < parameters_.size(); ++id) {
      dense.push_back(parameters_[id].sparse_rows > 0 ? part(step.rows(id).values, 0, 0)
                                                      : as_buffer(step.gradient(id)));
    }
    const double norm = options_.compute_norm ? step.norm().value : 0;
    for (const Work& work : dice_.one_in(2) ? backward_->allgather_in_forward_order(dense)
                                            : std::vector{backward_->allgather_shards(dense)})
      work.wait();
    Values all;
    for (ParameterId id = 0; id < parameters_.size(); ++id) {
      const Values got = parameters_[id].sparse_rows > 0 ? densified(id, step.rows(id)) : machine_.read(dense[id]);
      check_values(id, got);
      EXPECT_EQ(step.used(id),
                std::ranges::any_of(given_[id], [](const Given& given) { return given.fires[0] || given.fires[1]; }));
      all.insert(all.end(), got.begin(), got.end());
    }
    EXPECT_NEAR(norm,
                options_.compute_norm ? std::sqrt(std::inner_product(all.begin(), all.end(), all.begin(), 0.0)) : 0,
                1e-10);
    for (const BucketTiming& bucket : options_.record_timings ? step.timings() : std::vector<BucketTiming>()) {
      EXPECT_LE(bucket.started_us, bucket.done_us);
    }
    all.push_back(norm);
    return all;
  }

  Values densified(ParameterId id, const SparseRows& rows) {
    std::set<double> expected;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      for (const Values& indices : given_[id][rank].indices)
        expected.insert(indices.begin(), weights_[rank] > 0 ? indices.end() : indices.begin());
    }
    const Values indices = machine_.read(rows.indices);
    EXPECT_EQ(indices, Values(expected.begin(), expected.end()));
    const auto width = static_cast<std::size_t>(parameters_[id].shape[1]);
    Values dense(element_count(parameters_[id]));
    for (std::size_t at = 0; const double value : machine_.read(rows.values)) {
      dense.at((static_cast<std::size_t>(indices.at(at / width)) * width) + (at % width)) = value;
      ++at;
    }
    return dense;
  }

  void check_values(ParameterId id, const Values& got) const {
    const DType dtype = parameters_[id].dtype;
    const bool sparse = parameters_[id].sparse_rows > 0;
    const DType asked = options_.wire_dtype.value_or(DType::f32);
    const DType wire = !sparse && ranks_ > 1 && dtype != DType::f64 && size_of(asked) < size_of(dtype) ? asked : dtype;
    std::vector<Values> terms;
    for (const Given& given : given_[id]) terms.push_back(given.total);
    const bool weighted = options_.step_agreement;
    const bool in_order =
        sparse || ((options_.deterministic || always_exact_) && (!weighted || !options_.comm_hook.reduce));
    if (in_order && wire == dtype && (!weighted || options_.op == ReduceOp::mean)) {
      EXPECT_TRUE(same(
          got, weighted ? weighted_reference(terms, weights_, dtype) : reference(terms, dtype, {.op = options_.op})))
          << id;
      return;
    }
    const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
    const double divisor = options_.op == ReduceOp::mean ? total : 1;
    const auto epsilon = [](DType type) {
      return type == DType::i8 ? 0 : std::array{0x1p-52, 0x1p-23, 0x1p-10, 0x1p-7}.at(static_cast<std::size_t>(type));
    };
    const double largest = (sparse ? static_cast<double>(kMostRows) : 1) * total / divisor;
    const double tolerance = largest * ((wire == DType::i8 ? 1.0 / 63 : 0) +
                                        (static_cast<double>(ranks_ + 1) * std::max(epsilon(dtype), epsilon(wire))));
    for (std::size_t i = 0; i < got.size(); ++i) {
      double expected = 0;
      for (std::size_t rank = 0; rank < ranks_; ++rank) expected += weights_[rank] * terms[rank][i] / divisor;
      ASSERT_NEAR(got[i], expected, tolerance) << id << ' ' << i;
    }
  }

  Dice dice_;
  Machine& machine_;
  std::size_t ranks_;
  std::size_t self_;
  std::vector<Parameter> parameters_;
  ReducerOptions options_;
  Backward backward_;
  bool always_exact_;
  Values weights_;
  std::optional<std::size_t> abandons_;
  /// By parameter and rank.
  std::vector<std::vector<Given>> given_;
};

using Combinations = OnEveryRank;

// Each setup and world size draws other trials. GRADSYNC_TRIALS asks for a longer run.
TEST_P(Combinations, MatchTheSerialReference) {
  const char* asked = std::getenv("GRADSYNC_TRIALS");
  for (int number = 0; number < (asked != nullptr ? std::atoi(asked) : 12); ++number) {
    SCOPED_TRACE("trial " + std::to_string(number));
    Trial trial(group(), machine(), detail::mix(detail::hash_text(GetParam().name), size_, number));
    for (int window = 0; window < 2; ++window) EXPECT_TRUE(same_on_all_ranks(trial.run_window()));
  }
}

GRADSYNC_RUN_ON(Combinations, all_setups());

}  // namespace
}  // namespace gradsync::test
