#pragma once

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>

#include <gradsync/elastic.hpp>
#include <gradsync/reducer.hpp>

#include "network.hpp"
#include "power_sgd.hpp"

namespace fashion {

inline constexpr std::size_t kGlobalBatch = 120;
inline constexpr double kLargestNorm = 2;

struct Settings {
  std::string data = "/usr/share/datasets/fashion-mnist";
  int epochs = 3;
  unsigned seed = 0;
  /// If it is positive, a communication hook sends each matrix as two factors of this rank.
  int power_sgd_rank = 0;
  /// If it is set, the ranks are this many threads of one process.
  std::optional<int> threads;
  /// If it is set, the job goes on in this way when it loses a rank.
  std::optional<gradsync::Recovery> recovery;
  gradsync::ReducerOptions reducer{.op = gradsync::ReduceOp::sum, .first_bucket_bytes = 4096, .compute_norm = true};
};

/// An epoch has a step for each batch, and one more that tests the network. A step has two parts, so that an elastic
/// job can repeat the first, `compute`, which changes no state.
class Trainer {
 public:
  // Each rank starts from different weights, to show that the broadcast makes them equal.
  Trainer(const gradsync::ProcessGroup& group, const Settings& settings, const Dataset& training, const Dataset& test)
      : settings_(settings),
        training_(training),
        test_(test),
        network_((1000 * settings.seed) + static_cast<unsigned>(group.rank())),
        reducer_(make_reducer(group, network_, settings)) {
    for (Network::Tensor& tensor : network_.parameters()) {
      momenta_.emplace_back(reducer_.shard(weights_.size()).count);
      weights_.push_back({tensor.values.data(), tensor.values.size()});
    }
    group.broadcast(weights_, 0).wait();
  }

  void register_with(gradsync::ElasticJob& job) {
    job.keep(reducer_);
    job.keep(weights_);
    for (std::vector<float>& momentum : momenta_) job.keep(gradsync::Buffer{momentum.data(), momentum.size()});
  }

  [[nodiscard]] std::int64_t steps() const { return settings_.epochs * steps_per_epoch(); }

  void compute(const gradsync::ProcessGroup& group, std::int64_t step) {
    const auto [epoch, at] = place_of(step);
    if (at >= training_.labels.size()) return run_test(group);
    const auto rest = order_of(epoch).subspan(at);
    const auto global_batch = rest.first(std::min(kGlobalBatch, rest.size()));
    const auto batch = own_part(group, global_batch);
    network_.forward(training_, batch);
    reducer_.zero_gradients();
    reducer_.begin();
    // Summed over the ranks, this is the mean over the global batch however unevenly that divides.
    network_.backward(
        training_, batch, 1 / static_cast<float>(global_batch.size()),
        [&](Network::Id id) { return static_cast<float*>(reducer_.gradient(id).data); },
        [&](Network::Id id) { reducer_.mark_ready(id); });
    reduced_ = reducer_.finish();
  }

  void update(int rank, std::int64_t step) {
    const auto [epoch, at] = place_of(step);
    const double done =
        (epoch + (static_cast<double>(at) / static_cast<double>(training_.labels.size()))) / settings_.epochs;
    if (reduced_) {
      descend(*reduced_, static_cast<float>(0.1 * (1 - done)));
    } else if (rank == 0) {
      std::printf("epoch %d: test accuracy %.2f%%\n", epoch + 1, 100 * accuracy_);
      std::fflush(stdout);
    }
  }

  /// The last step has shown that all ranks hold the same bits.
  void report(int size) const {
    std::string bits;
    for (const gradsync::Buffer& weight : weights_)
      bits.append(static_cast<const char*>(weight.data), weight.count * sizeof(float));
    std::printf("all %d ranks hold the same weights, with the hash %016zx\n", size, std::hash<std::string>()(bits));
    std::fflush(stdout);
  }

 private:
  static gradsync::Reducer make_reducer(const gradsync::ProcessGroup& group, Network& network,
                                        const Settings& settings) {
    std::vector<gradsync::Parameter> parameters;
    for (const Network::Tensor& tensor : network.parameters()) parameters.push_back({tensor.name, tensor.shape});
    gradsync::ReducerOptions options = settings.reducer;
    if (settings.power_sgd_rank > 0) {
      options.comm_hook = PowerSgd::hook(parameters, options.op, static_cast<std::size_t>(settings.power_sgd_rank));
    }
    return {group, parameters, options};
  }

  static std::span<const std::size_t> own_part(const gradsync::ProcessGroup& group, std::span<const std::size_t> all) {
    const auto start = [&](int rank) {
      return all.size() * static_cast<std::size_t>(rank) / static_cast<std::size_t>(group.size());
    };
    return all.first(start(group.rank() + 1)).subspan(start(group.rank()));
  }

  [[nodiscard]] std::int64_t steps_per_epoch() const {
    return static_cast<std::int64_t>((training_.labels.size() + kGlobalBatch - 1) / kGlobalBatch) + 1;
  }

  /// Returns the step's epoch, and how many examples come before it there.
  [[nodiscard]] std::pair<int, std::size_t> place_of(std::int64_t step) const {
    return {static_cast<int>(step / steps_per_epoch()),
            static_cast<std::size_t>(step % steps_per_epoch()) * kGlobalBatch};
  }

  /// The order depends on nothing but the epoch, so a process that joins late finds the same one.
  std::span<const std::size_t> order_of(int epoch) {
    if (shuffled_epochs_ == 0) std::iota(order_.begin(), order_.end(), 0);
    for (; shuffled_epochs_ <= epoch; ++shuffled_epochs_)
      std::ranges::shuffle(order_, std::mt19937((1000 * settings_.seed) + static_cast<unsigned>(shuffled_epochs_)));
    return order_;
  }

  void run_test(const gradsync::ProcessGroup& group) {
    reduced_.reset();
    std::vector<std::size_t> all(test_.labels.size());
    std::iota(all.begin(), all.end(), 0);
    auto right = static_cast<double>(network_.forward(test_, own_part(group, all)));
    group.allreduce(gradsync::Buffer{&right, 1, gradsync::DType::f64}).wait();
    accuracy_ = right / static_cast<double>(all.size());
    if (const auto drift = group.compare_replicas(weights_))
      throw std::runtime_error(std::string("the replicas differ in ") + network_.parameters().at(drift->buffer).name);
  }

  // Momentum with clipping. Unless the Reducer is sharded, a shard is the whole parameter.
  void descend(const gradsync::Step& step, float rate) {
    const gradsync::GradientNorm norm = step.norm();
    if (!norm.finite) return;  // on all ranks alike
    const auto clip = static_cast<float>(std::min(1.0, kLargestNorm / norm.value));
    for (gradsync::ParameterId id = 0; id < weights_.size(); ++id) {
      const gradsync::Shard own = reducer_.shard(id);
      const float* gradient = static_cast<const float*>(step.gradient(id).data) + own.begin;
      float* weight = static_cast<float*>(weights_[id].data) + own.begin;
      for (std::size_t i = 0; i < own.count; ++i) {
        momenta_[id][i] = (0.9F * momenta_[id][i]) + (clip * gradient[i]);
        weight[i] -= rate * momenta_[id][i];
      }
    }
    if (settings_.reducer.sharded) reducer_.allgather_shards(weights_).wait();
  }

  const Settings& settings_;
  const Dataset& training_;
  const Dataset& test_;
  std::vector<std::size_t> order_ = std::vector<std::size_t>(training_.labels.size());
  int shuffled_epochs_ = 0;
  Network network_;
  gradsync::Reducer reducer_;
  std::vector<gradsync::Buffer> weights_;
  /// Optimizer state, kept only for this rank's shards.
  std::vector<std::vector<float>> momenta_;
  /// What `compute` leaves for `update`: the gradients, or else the result of a test.
  std::optional<gradsync::Step> reduced_;
  double accuracy_ = 0;
};

}  // namespace fashion
