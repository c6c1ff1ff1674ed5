#include "network.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace fashion {
namespace {

constexpr float kPixelScale = 1.0F / 255;

/// The inner loop of both passes, since weights have one row per input. It skips inputs that are 0, as half are.
template <std::size_t Size>
void add_scaled(float* __restrict to, const float* __restrict row, float factor) {
  if (factor == 0) return;
  for (std::size_t i = 0; i < Size; ++i) to[i] += factor * row[i];
}

}  // namespace

Network::Network(unsigned seed)
    : parameters_{{{"hidden.weight", {kPixels, kHidden}},
                   {"hidden.bias", {kHidden}},
                   {"output.weight", {kHidden, kClasses}},
                   {"output.bias", {kClasses}}}} {
  std::mt19937 random(seed);
  for (Tensor& tensor : parameters_) {
    tensor.values.resize(static_cast<std::size_t>(
        std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies())));
    if (tensor.shape.size() == 1) continue;
    std::normal_distribution<float> normal(0, std::sqrt(2 / static_cast<float>(tensor.shape[0])));
    for (float& value : tensor.values) value = normal(random);
  }
}

std::size_t Network::forward(const Dataset& data, std::span<const std::size_t> batch) {
  hidden_.resize(batch.size());
  probabilities_.resize(batch.size());
  std::size_t right = 0;
  for (std::size_t n = 0; n < batch.size(); ++n) {
    const auto image = data.image(batch[n]);
    auto& hidden = hidden_[n];
    std::ranges::copy(parameters_[hidden_bias].values, hidden.begin());
    for (std::size_t i = 0; i < kPixels; ++i) {
      add_scaled<kHidden>(hidden.data(), &parameters_[hidden_weight].values[i * kHidden],
                          static_cast<float>(image[i]) * kPixelScale);
    }
    for (float& value : hidden) value = std::max(value, 0.0F);

    auto& scores = probabilities_[n];
    std::ranges::copy(parameters_[output_bias].values, scores.begin());
    for (std::size_t i = 0; i < kHidden; ++i)
      add_scaled<kClasses>(scores.data(), &parameters_[output_weight].values[i * kClasses], hidden[i]);
    const float best = std::ranges::max(scores);
    if (std::ranges::max_element(scores) - scores.begin() == data.labels[batch[n]]) ++right;
    for (float& score : scores) score = std::exp(score - best);
    const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
    for (float& score : scores) score /= total;
  }
  return right;
}

void Network::backward(const Dataset& data, std::span<const std::size_t> batch, float scale,
                       const std::function<float*(Id)>& gradient, const std::function<void(Id)>& ready) {
  // The activations are overwritten with the loss's gradients with respect to them.
  float* weight = gradient(output_weight);
  float* bias = gradient(output_bias);
  for (std::size_t n = 0; n < batch.size(); ++n) {
    auto& error = probabilities_[n];
    error[data.labels[batch[n]]] -= 1;
    add_scaled<kClasses>(bias, error.data(), scale);
    for (std::size_t i = 0; i < kHidden; ++i) {
      float& hidden = hidden_[n][i];
      add_scaled<kClasses>(weight + (i * kClasses), error.data(), scale * hidden);
      if (hidden > 0)
        hidden = std::inner_product(error.begin(), error.end(), &parameters_[output_weight].values[i * kClasses], 0.0F);
    }
  }
  ready(output_bias);
  ready(output_weight);

  weight = gradient(hidden_weight);
  bias = gradient(hidden_bias);
  for (std::size_t n = 0; n < batch.size(); ++n) {
    const auto image = data.image(batch[n]);
    add_scaled<kHidden>(bias, hidden_[n].data(), scale);
    for (std::size_t i = 0; i < kPixels; ++i) {
      add_scaled<kHidden>(weight + (i * kHidden), hidden_[n].data(),
                          scale * static_cast<float>(image[i]) * kPixelScale);
    }
  }
  ready(hidden_bias);
  ready(hidden_weight);
}

}  // namespace fashion
