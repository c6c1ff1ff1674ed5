#pragma once

#include <memory>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tests/support/numbers.hpp"

namespace gradsync::test {

/// An optimiser that runs on the current stream without blocking the host, and can be captured in a graph. Each step
/// halves the weights and adds the gradient, so a step that should have been skipped shows even if its gradient is
/// zero.
class Optimizer {
 public:
  /// `gradient` is f32. The optimiser does nothing while `skip_flag` is set.
  Optimizer(const Gradient& gradient, Allocation skip_flag);

  void step();
  /// Synchronises the current stream, and returns the weights.
  [[nodiscard]] Values weights() const;

  /// Returns the expected weight after one step with each of these gradients.
  static double after(const Values& gradients);

 private:
  void update();

  Gradient gradient_;
  Allocation skip_flag_;
  std::vector<float> weights_;
  /// Copies of the skip flag and the gradient, in memory that the stream can write. Freeing it waits for the steps that
  /// are still on the stream, so this member is declared last and destroyed first.
  std::shared_ptr<float> copies_;
};

}  // namespace gradsync::test
