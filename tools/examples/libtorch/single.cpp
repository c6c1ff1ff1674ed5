// Trains a CNN and saves it as cnn.pt. single.cpp does so in one process, and parallel.cpp on up to 64 ranks.
#include <torch/cuda.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <cstdio>

#include "cnn.hpp"

int main() try {
  torch::manual_seed(0);
  const Dataset data(2048);
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  auto model = Cnn(device);
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));

  for (int epoch = 1; epoch <= 3; ++epoch) {
    torch::Tensor loss;
    const torch::Tensor order = torch::randperm(data.labels.size(0));
    for (std::int64_t first = 0; first < order.size(0); first += 64) {
      const torch::Tensor rows = order.slice(0, first, first + 64);
      const torch::Tensor images = data.images.index_select(0, rows).to(device);
      const torch::Tensor labels = data.labels.index_select(0, rows).to(device);
      optimizer.zero_grad();
      loss = torch::cross_entropy_loss(model->forward(images), labels);
      loss.backward();
      optimizer.step();
    }
    std::printf("epoch %d: loss %.4f\n", epoch, loss.item<double>());
  }
  torch::save(model, "cnn.pt");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
