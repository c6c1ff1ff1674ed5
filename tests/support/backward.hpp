#pragma once

#include <string>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tests/harness/setups.hpp"

namespace gradsync::test {

inline constexpr std::array kStorages{Storage::views, Storage::inplace, Storage::staged};

/// f32 parameters named "p0", "p1", ... with these numbers of elements.
std::vector<Parameter> parameters_of(const std::vector<std::int64_t>& counts);

inline Buffer as_buffer(const Gradient& g) { return {g.data, g.count, g.dtype, g.device}; }
inline Gradient as_gradient(const Buffer& b) { return {b.data, b.count, b.dtype, b.device}; }

/// The ids in each bucket.
using Layout = std::vector<std::vector<ParameterId>>;
Layout layout_of(const Plan& plan);

/// Plays a framework's part, the same way for every storage.
class Backward {
 public:
  Backward(const ProcessGroup& group, Machine& machine, std::vector<Parameter> parameters,
           const ReducerOptions& options = {});

  Reducer* operator->() { return &reducer_; }
  /// Where backward writes the gradient.
  [[nodiscard]] Buffer gradient(ParameterId id) const { return gradients_[id]; }

  /// Calls the hook.
  void mark(ParameterId id, std::optional<Stream> stream = {});
  /// Writes the gradient, then calls the hook.
  void produce(ParameterId id, const Values& values);
  void produce(ParameterId id, double value) { produce(id, Values(gradients_[id].count, value)); }
  /// A whole synchronised pass in reverse registration order, with `value` everywhere.
  Step pass(double value);

  [[nodiscard]] Values result(const Step& step, ParameterId id) const;
  /// Whether every element of the result is `value`, give or take a rounding or two.
  [[nodiscard]] testing::AssertionResult holds(const Step& step, ParameterId id, double value) const;

 private:
  Machine& machine_;
  Storage storage_;
  std::vector<Buffer> gradients_;
  Reducer reducer_;
};

}  // namespace gradsync::test
