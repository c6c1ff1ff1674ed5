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

/// The parameter ids in each bucket.
using Layout = std::vector<std::vector<ParameterId>>;
Layout layout_of(const Plan& plan);

/// Drives a Reducer as a framework's backward pass would, with one interface for every kind of storage.
class Backward {
 public:
  Backward(const ProcessGroup& group, Machine& machine, std::vector<Parameter> parameters,
           const ReducerOptions& options = {});

  Reducer* operator->() { return &reducer_; }
  /// The buffer to which backward writes the gradient.
  [[nodiscard]] Buffer gradient(ParameterId id) const { return gradients_[id]; }

  /// Calls `mark_ready`.
  void mark(ParameterId id, std::optional<Stream> stream = {});
  /// Writes the gradient, then calls `mark_ready`.
  void produce(ParameterId id, const Values& values);
  void produce(ParameterId id, double value) { produce(id, Values(gradients_[id].count, value)); }
  /// Calls `mark_ready` with these rows of a sparse parameter.
  void produce_rows(ParameterId id, const Values& indices, const Values& values);
  /// Runs a synchronised pass in reverse registration order, with every gradient element set to `value`.
  Step pass(double value);

  [[nodiscard]] Values result(const Step& step, ParameterId id) const;
  /// Whether every element of the result is `value`, within a relative error of 1e-6.
  [[nodiscard]] testing::AssertionResult holds(const Step& step, ParameterId id, double value) const;

 private:
  Machine& machine_;
  Storage storage_;
  std::vector<Buffer> gradients_;
  Reducer reducer_;
};

}  // namespace gradsync::test
