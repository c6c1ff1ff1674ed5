#include "tests/support/backward.hpp"

#include <cmath>

namespace gradsync::test {
namespace {

std::vector<Buffer> allocate(Machine& machine, std::vector<Parameter>& parameters, Storage storage) {
  std::vector<Buffer> gradients(parameters.size());
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    Parameter& parameter = parameters[id];
    gradients[id].dtype = parameter.dtype;
    if (storage == Storage::views || parameter.sparse_rows > 0) continue;
    gradients[id] = parameter.gradient ? as_buffer(*parameter.gradient)
                                       : machine.buffer(Values(element_count(parameter)), parameter.dtype);
    if (storage == Storage::inplace) parameter.gradient = as_gradient(gradients[id]);
  }
  return gradients;
}

}  // namespace

std::vector<Parameter> parameters_of(const std::vector<std::int64_t>& counts) {
  std::vector<Parameter> parameters;
  parameters.reserve(counts.size());
  for (const std::int64_t count : counts) parameters.push_back({"p" + std::to_string(parameters.size()), {count}});
  return parameters;
}

Layout layout_of(const Plan& plan) {
  Layout layout;
  for (const Bucket& bucket : plan.buckets) layout.push_back(bucket.parameters);
  return layout;
}

Backward::Backward(const ProcessGroup& group, Machine& machine, std::vector<Parameter> parameters,
                   const ReducerOptions& options)
    : machine_(machine),
      storage_(options.storage),
      gradients_(allocate(machine, parameters, storage_)),
      reducer_(group, parameters, options) {
  for (ParameterId id = 0; id < gradients_.size() && storage_ == Storage::views; ++id) {
    if (parameters[id].sparse_rows == 0) gradients_[id] = as_buffer(reducer_.gradient(id));
  }
}

void Backward::mark(ParameterId id, std::optional<Stream> stream) {
  const bool staged = storage_ == Storage::staged;
  reducer_.mark_ready(id, {staged ? std::optional(as_gradient(gradients_[id])) : std::nullopt, stream});
}

void Backward::produce(ParameterId id, const Values& values) {
  machine_.write(gradients_[id], values);
  mark(id);
}

void Backward::produce_rows(ParameterId id, const Values& indices, const Values& values) {
  reducer_.mark_ready(
      id, {.rows = SparseRows{machine_.buffer(indices, DType::i64), machine_.buffer(values, gradients_[id].dtype)}});
}

Step Backward::pass(double value) {
  reducer_.begin();
  for (ParameterId id = gradients_.size(); id-- > 0;) produce(id, value);
  return reducer_.finish();
}

Values Backward::result(const Step& step, ParameterId id) const { return machine_.read(as_buffer(step.gradient(id))); }

testing::AssertionResult Backward::holds(const Step& step, ParameterId id, double value) const {
  for (const double got : result(step, id)) {
    if (std::fabs(got - value) <= 1e-6 * std::fabs(value)) continue;
    return testing::AssertionFailure() << "parameter " << id << " holds " << got << ", not " << value;
  }
  return testing::AssertionSuccess();
}

}  // namespace gradsync::test
