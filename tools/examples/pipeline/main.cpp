// A network of four layers, split into 2 stages, each with 2 replicas. Run it with `mpirun -n 4`; `--weights` prints
// the result. Ranks 0 and 1 hold the first stage and lead; ranks 2 and 3 hold the second and serve them.
#include <array>
#include <cstdio>
#include <string_view>

#include <gradsync/autograd.hpp>
#include <gradsync/rpc_mpi.hpp>

#include "tape.hpp"

namespace {

namespace autograd = gradsync::autograd;
namespace rpc = gradsync::rpc;
using tape::Tensor;

constexpr std::array<std::int64_t, 5> kWidths{4, 8, 8, 8, 1};
constexpr int kReplicas = 2;
constexpr int kMicroBatches = 4;
constexpr int kRows = 4;

/// Two layers, whose gradients are averaged over the stage's replicas.
class Stage {
 public:
  Stage(const gradsync::ProcessGroup& replicas, std::size_t first_layer)
      : first_layer_(first_layer), reducer_(replicas, {parameter(first_layer), parameter(first_layer + 1)}) {
    for (std::size_t id = 0; id < weights_.size(); ++id) {
      const std::size_t layer = first_layer + id;
      weights_[id] = tape::matrix(kWidths[layer], kWidths[layer + 1], [&](auto row, auto column) {
        return std::sin(std::pow((100 * static_cast<std::int64_t>(layer)) + (row * kWidths[layer + 1]) + column, 2)) /
               2;
      });
      weights_[id].edge = autograd::leaf(reducer_, id);
    }
  }

  void begin() {
    reducer_.zero_gradients();
    reducer_.begin();
  }

  [[nodiscard]] Tensor forward(const Tensor& x) const { return tape::layer(tape::layer(x, weights_[0]), weights_[1]); }

  void update() {
    const gradsync::Step step = reducer_.finish();
    for (std::size_t id = 0; id < weights_.size(); ++id) {
      const auto* gradient = static_cast<const float*>(step.gradient(id).data);
      auto* weight = static_cast<float*>(weights_[id].buffer.data);
      for (std::size_t i = 0; i < weights_[id].buffer.count; ++i) weight[i] -= 0.3F * gradient[i];
    }
  }

  void print() const {
    for (std::size_t id = 0; id < weights_.size(); ++id) {
      std::printf("layer %zu", first_layer_ + id);
      const auto* weight = static_cast<const float*>(weights_[id].buffer.data);
      for (std::size_t i = 0; i < weights_[id].buffer.count; ++i) std::printf(" %.9g", weight[i]);
      std::printf("\n");
    }
  }

 private:
  /// Its hook fires once for each micro-batch.
  static gradsync::Parameter parameter(std::size_t layer) {
    return {.name = "layer " + std::to_string(layer),
            .shape = {kWidths[layer], kWidths[layer + 1]},
            .hooks = kMicroBatches};
  }

  std::size_t first_layer_;
  gradsync::Reducer reducer_;
  std::array<Tensor, 2> weights_;
};

struct MicroBatch {
  Tensor x;
  Tensor target;
};

std::vector<MicroBatch> micro_batches(int step, int replica) {
  std::vector<MicroBatch> batches;
  for (std::int64_t index = 0; index < kMicroBatches; ++index) {
    const std::int64_t first = ((((step * kReplicas) + replica) * std::int64_t{kMicroBatches}) + index) * kRows;
    const Tensor x =
        tape::matrix(kRows, kWidths[0], [&](auto row, auto column) { return std::sin((first + row) * (column + 1)); });
    batches.push_back(
        {x, tape::matrix(kRows, 1, [&](auto row, auto) { return (tape::at(x, row, 0) - tape::at(x, row, 1)) / 2; })});
  }
  return batches;
}

float train_step(rpc::Agent& agent, const autograd::Engine& engine, Stage& stage,
                 const std::vector<MicroBatch>& batches) {
  const int next = agent.rank() + kReplicas;
  float total = 0;
  agent.call(next, "begin");
  stage.begin();

  const autograd::Context context(engine);  // the calls below are recorded in it
  std::vector<rpc::Future> outputs;
  outputs.reserve(batches.size());
  for (const MicroBatch& batch : batches) {
    outputs.push_back(agent.call_async(next, "forward", {.tensors = {stage.forward(batch.x)}}));
  }
  for (std::size_t i = 0; i < batches.size(); ++i) {
    const Tensor loss = tape::loss(outputs[i].get().tensors[0], batches[i].target, 1.0F / (kMicroBatches * kRows));
    autograd::backward(context, {{loss}});  // on both stages; the last one launches their buckets
    total += tape::at(loss, 0, 0);
  }

  const rpc::Future updated = agent.call_async(next, "update");
  stage.update();
  updated.get();
  return total;
}

void train(bool print_weights) {
  const auto world = gradsync::make_mpi_group(MPI_COMM_WORLD);
  if (world.size() != 2 * kReplicas) throw std::runtime_error("run this with mpirun -n 4");
  const bool leads = world.rank() < kReplicas;
  Stage stage(world.split(leads ? 0 : 1).value_or(world), leads ? 0 : 2);

  rpc::Agent agent = rpc::make_agent(MPI_COMM_WORLD);
  const autograd::Engine engine(agent);
  agent.handle("forward", [&](const rpc::Request& request) {
    return rpc::Message{.tensors = {stage.forward(request.tensors[0])}};
  });
  agent.handle("begin", [&](const rpc::Request&) { return stage.begin(), rpc::Message(); });
  agent.handle("update", [&](const rpc::Request&) { return stage.update(), rpc::Message(); });

  for (int step = 0; leads && step < 50; ++step) {
    const float loss = train_step(agent, engine, stage, micro_batches(step, agent.rank()));
    if (agent.rank() == 0 && step % 7 == 0) std::printf("step %2d: loss %.5f\n", step, loss);
  }
  agent.shutdown();  // the second stage spends the whole run in here
  if (print_weights) stage.print();
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  try {
    train(argc > 1 && std::string_view(argv[1]) == "--weights");
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  MPI_Finalize();
}
