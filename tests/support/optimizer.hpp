#pragma once

#include <memory>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tests/support/numbers.hpp"

namespace gradsync::test {

/// An optimiser that runs on the current stream with no wait on the host, and can be captured in a graph. Each step
/// halves the weights and adds the gradient, so even a gradient of zeros would move them.
class Optimizer {
 public:
  /// `gradient` is f32. The optimiser does nothing while `skip_flag` is set.
  Optimizer(const Gradient& gradient, Allocation skip_flag);

  void step();
  /// Waits for the stream.
  [[nodiscard]] Values weights() const;

  /// What the weights are after steps with these gradients.
  static double after(const Values& gradients);

 private:
  void update();

  Gradient gradient_;
  Allocation skip_flag_;
  std::vector<float> weights_;
  /// The flag and then the gradient, in memory that the stream can copy to. Freeing it waits for the steps that are
  /// still on the stream, so it goes first.
  std::shared_ptr<float> copies_;
};

}  // namespace gradsync::test
