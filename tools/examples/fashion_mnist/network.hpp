#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "dataset.hpp"

namespace fashion {

/// A perceptron with one hidden layer and a softmax. It knows nothing of ranks.
class Network {
 public:
  static constexpr std::size_t kHidden = 128;
  enum Id : std::uint8_t { hidden_weight, hidden_bias, output_weight, output_bias };

  struct Tensor {
    const char* name;
    std::vector<std::int64_t> shape;
    std::vector<float> values{};
  };

  explicit Network(unsigned seed);

  /// Indexed by `Id`.
  std::array<Tensor, 4>& parameters() { return parameters_; }

  /// Runs forward on a batch, and returns how many examples it classifies correctly.
  std::size_t forward(const Dataset& data, std::span<const std::size_t> batch);
  /// Adds the gradients of `scale` times the last batch's summed loss to `gradient(id)`, and calls `ready(id)` as each
  /// is complete.
  void backward(const Dataset& data, std::span<const std::size_t> batch, float scale,
                const std::function<float*(Id)>& gradient, const std::function<void(Id)>& ready);

 private:
  std::array<Tensor, 4> parameters_;
  // Saved by forward for backward, with one entry for each example of the batch.
  std::vector<std::array<float, kHidden>> hidden_;
  std::vector<std::array<float, kClasses>> probabilities_;
};

}  // namespace fashion
