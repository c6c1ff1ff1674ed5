// Trains a small network on Fashion-MNIST, with each rank taking a part of every batch.
#include <getopt.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <future>
#include <numeric>
#include <random>
#include <string_view>

#include <gradsync/init.hpp>
#include <gradsync/reducer.hpp>

#include "network.hpp"
#include "power_sgd.hpp"

namespace fashion {
namespace {

constexpr std::size_t kGlobalBatch = 120;
constexpr double kLargestNorm = 2;

struct Settings {
  std::string data = "/usr/share/datasets/fashion-mnist";
  int epochs = 3;
  unsigned seed = 0;
  /// If it is positive, a communication hook sends each matrix as two factors of this rank.
  int power_sgd_rank = 0;
  /// If it is set, the ranks are this many threads of one process.
  std::optional<int> threads;
  gradsync::ReducerOptions reducer{.op = gradsync::ReduceOp::sum, .first_bucket_bytes = 4096, .compute_norm = true};
};

Settings parse(int argc, char** argv) {
  const std::array<option, 11> options{{{"data", required_argument, nullptr, 'd'},
                                        {"epochs", required_argument, nullptr, 'e'},
                                        {"threads", required_argument, nullptr, 't'},
                                        {"record", required_argument, nullptr, 'r'},
                                        {"sharded", no_argument, nullptr, 's'},
                                        {"deterministic", no_argument, nullptr, 'x'},
                                        {"bf16-wire", no_argument, nullptr, 'w'},
                                        {"int8-wire", no_argument, nullptr, 'i'},
                                        {"power-sgd", required_argument, nullptr, 'p'},
                                        {"seed", required_argument, nullptr, 'z'}}};
  Settings settings;
  bool understood = true;
  for (int found = 0; (found = getopt_long(argc, argv, "", options.data(), nullptr)) != -1;) {
    switch (found) {
      case 'd': settings.data = optarg; break;
      case 'e': settings.epochs = std::atoi(optarg); break;
      case 't': settings.threads = std::atoi(optarg); break;
      case 'r': settings.reducer.trace_folder = optarg; break;
      case 's': settings.reducer.sharded = true; break;
      case 'x': settings.reducer.deterministic = true; break;
      case 'w': settings.reducer.wire_dtype = gradsync::DType::bf16; break;
      case 'i': settings.reducer.wire_dtype = gradsync::DType::i8; break;
      case 'p': settings.power_sgd_rank = std::atoi(optarg); break;
      case 'z': settings.seed = static_cast<unsigned>(std::atoi(optarg)); break;
      default: understood = false;
    }
  }
  if (understood && optind == argc && settings.epochs > 0 && settings.threads.value_or(1) > 0) return settings;
  throw std::runtime_error(
      "usage: fashion_mnist [--data FOLDER] [--epochs N] [--threads N] [--seed N] [--sharded] [--deterministic] "
      "[--bf16-wire | --int8-wire | --power-sgd RANK] [--record FOLDER]");
}

class Trainer {
 public:
  // Each rank starts from different weights, to show that the broadcast makes them equal.
  Trainer(const gradsync::ProcessGroup& group, const Settings& settings)
      : group_(group),
        network_((1000 * settings.seed) + static_cast<unsigned>(group.rank())),
        reducer_(make_reducer(group, network_, settings)) {
    for (Network::Tensor& tensor : network_.parameters()) {
      momenta_.emplace_back(reducer_.shard(weights_.size()).count);
      weights_.push_back({tensor.values.data(), tensor.values.size()});
    }
    group.broadcast(weights_, 0).wait();
  }

  void train_on(const Dataset& data, std::span<const std::size_t> global_batch, float rate) {
    const auto batch = own_part(global_batch);
    network_.forward(data, batch);
    reducer_.zero_gradients();
    reducer_.begin();
    // Summed over the ranks, this is the mean over the global batch however unevenly that divides.
    network_.backward(
        data, batch, 1 / static_cast<float>(global_batch.size()),
        [&](Network::Id id) { return static_cast<float*>(reducer_.gradient(id).data); },
        [&](Network::Id id) { reducer_.mark_ready(id); });
    update(reducer_.finish(), rate);
  }

  double accuracy_on(const Dataset& data) {
    std::vector<std::size_t> all(data.labels.size());
    std::iota(all.begin(), all.end(), 0);
    auto right = static_cast<double>(network_.forward(data, own_part(all)));
    group_.allreduce(gradsync::Buffer{&right, 1, gradsync::DType::f64}).wait();
    return right / static_cast<double>(all.size());
  }

  /// Throws unless all ranks hold the same bits.
  std::size_t fingerprint() {
    if (const auto drift = group_.compare_replicas(weights_)) {
      throw std::runtime_error(std::string("the replicas differ in ") + network_.parameters().at(drift->buffer).name);
    }
    std::string bits;
    for (const gradsync::Buffer& weight : weights_)
      bits.append(static_cast<const char*>(weight.data), weight.count * sizeof(float));
    return std::hash<std::string>()(bits);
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

  [[nodiscard]] std::span<const std::size_t> own_part(std::span<const std::size_t> all) const {
    const auto start = [&](int rank) {
      return all.size() * static_cast<std::size_t>(rank) / static_cast<std::size_t>(group_.size());
    };
    return all.first(start(group_.rank() + 1)).subspan(start(group_.rank()));
  }

  // Momentum with clipping. Unless the Reducer is sharded, a shard is the whole parameter and nothing is gathered.
  void update(const gradsync::Step& step, float rate) {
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
    reducer_.allgather_shards(weights_).wait();
  }

  const gradsync::ProcessGroup& group_;
  Network network_;
  gradsync::Reducer reducer_;
  std::vector<gradsync::Buffer> weights_;
  /// Optimizer state, kept only for this rank's shards.
  std::vector<std::vector<float>> momenta_;
};

void train(const gradsync::ProcessGroup& group, const Settings& settings, const Dataset& training,
           const Dataset& test) {
  Trainer trainer(group, settings);

  std::vector<std::size_t> order(training.labels.size());
  std::iota(order.begin(), order.end(), 0);
  for (int epoch = 0; epoch < settings.epochs; ++epoch) {
    std::ranges::shuffle(order, std::mt19937((1000 * settings.seed) + static_cast<unsigned>(epoch)));
    for (std::size_t at = 0; at < order.size(); at += kGlobalBatch) {
      const double done = (epoch + (static_cast<double>(at) / static_cast<double>(order.size()))) / settings.epochs;
      trainer.train_on(training, std::span(order).subspan(at, std::min(kGlobalBatch, order.size() - at)),
                       static_cast<float>(0.1 * (1 - done)));
    }
    const double accuracy = trainer.accuracy_on(test);
    if (group.rank() == 0) std::printf("epoch %d: test accuracy %.2f%%\n", epoch + 1, 100 * accuracy);
  }
  const std::size_t fingerprint = trainer.fingerprint();
  if (group.rank() == 0)
    std::printf("all %d ranks hold the same weights, with the hash %016zx\n", group.size(), fingerprint);
}

void run(const Settings& settings) {
  const Dataset training = Dataset::read(settings.data, "train");
  const Dataset test = Dataset::read(settings.data, "t10k");
  if (!settings.threads) return train(gradsync::init(), settings, training, test);

  if (gradsync::launch().size > 1) throw std::runtime_error("--threads makes its own ranks, so it needs no launcher");
  const int size = *settings.threads;
  gradsync::InitOptions options;
  options.size = size;
  options.store = gradsync::memory_store();
  std::vector<std::future<void>> ranks;
  ranks.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    options.rank = rank;
    ranks.push_back(
        std::async(std::launch::async, [&, options] { train(gradsync::init(options), settings, training, test); }));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) {
  try {
    fashion::run(fashion::parse(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
