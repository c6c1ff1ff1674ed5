// The network and the data, which are the same with and without gradsync.
#pragma once

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>

inline constexpr int kClasses = 10;

struct CnnImpl : torch::nn::Module {
  explicit CnnImpl(torch::Device device) { Module::to(device); }

  torch::Tensor forward(const torch::Tensor& images) {
    const torch::Tensor features = torch::max_pool2d(norm(conv1(images)).relu(), 2);
    return classify(torch::max_pool2d(conv2(features).relu(), 2).flatten(1));
  }

  torch::nn::Conv2d conv1 = register_module("conv1", torch::nn::Conv2d(1, 8, 3));
  torch::nn::BatchNorm2d norm = register_module("norm", torch::nn::BatchNorm2d(8));
  torch::nn::Conv2d conv2 = register_module("conv2", torch::nn::Conv2d(8, 16, 3));
  torch::nn::Linear classify = register_module("classify", torch::nn::Linear(16 * 2 * 2, kClasses));
};
TORCH_MODULE(Cnn);

/// Each class is a random pattern, and each image is its class's pattern under noise, so nothing need be downloaded.
struct Dataset {
  explicit Dataset(std::int64_t size) : labels(torch::randint(kClasses, {size})) {
    const torch::Tensor patterns = torch::randn({kClasses, 1, 16, 16});
    images = patterns.index_select(0, labels) + torch::randn({size, 1, 16, 16});
  }

  torch::Tensor labels;
  torch::Tensor images;
};
