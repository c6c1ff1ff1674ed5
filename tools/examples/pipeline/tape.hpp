// A tiny framework: f32 matrices on the host, a layer and a loss. Each operation leaves a node that knows its backward.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <gradsync/autograd.hpp>

namespace tape {

using gradsync::autograd::Edge;
using gradsync::autograd::Gradients;
using gradsync::rpc::Tensor;

inline float& at(const Tensor& matrix, std::int64_t row, std::int64_t column) {
  return static_cast<float*>(matrix.buffer.data)[(row * matrix.shape[1]) + column];
}

template <class Element>
Tensor matrix(std::int64_t rows, std::int64_t columns, Element element) {
  const auto values = std::make_shared<std::vector<float>>(rows * columns);
  Tensor made{.buffer = {values->data(), values->size()}, .owner = values, .shape = {rows, columns}};
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column)
      at(made, row, column) = static_cast<float>(element(row, column));
  }
  return made;
}

inline Tensor transposed(const Tensor& a) {
  return matrix(a.shape[1], a.shape[0], [&](auto i, auto j) { return at(a, j, i); });
}

inline Tensor times(const Tensor& a, const Tensor& b) {
  return matrix(a.shape[0], b.shape[1], [&](auto row, auto column) {
    float sum = 0;
    for (std::int64_t i = 0; i < a.shape[1]; ++i) sum += at(a, row, i) * at(b, i, column);
    return sum;
  });
}

class Operation final : public gradsync::autograd::Node {
 public:
  using Derive = std::function<Gradients(const Tensor&)>;

  Operation(std::string name, std::vector<Edge> inputs, Derive derive)
      : Node(std::move(name), std::move(inputs)), derive_(std::move(derive)) {}
  Gradients backward(Gradients outputs) override { return derive_(outputs[0].value_or(Tensor())); }

 private:
  Derive derive_;
};

/// tanh(x w)
inline Tensor layer(const Tensor& x, const Tensor& w) {
  const Tensor sums = times(x, w);
  Tensor y =
      matrix(sums.shape[0], sums.shape[1], [&](auto row, auto column) { return std::tanh(at(sums, row, column)); });
  // It saves `y` before that has its edge, or else the node would own itself.
  const auto derive = [x, w, y](const Tensor& dy) {
    const Tensor dsums = matrix(y.shape[0], y.shape[1], [&](auto row, auto column) {
      return at(dy, row, column) * (1 - (at(y, row, column) * at(y, row, column)));
    });
    return Gradients{times(dsums, transposed(w)), times(transposed(x), dsums)};
  };
  y.edge = {std::make_shared<Operation>("layer", std::vector{x.edge, w.edge}, derive)};
  return y;
}

/// Half the sum of the squared errors of one column, times `weight`.
inline Tensor loss(const Tensor& y, const Tensor& target, float weight) {
  const Tensor errors = matrix(y.shape[0], 1, [&](auto row, auto) { return at(y, row, 0) - at(target, row, 0); });
  Tensor total = times(transposed(errors), errors);
  at(total, 0, 0) *= weight / 2;
  const auto derive = [errors, weight](const Tensor& dtotal) {
    return Gradients{
        matrix(errors.shape[0], 1, [&](auto row, auto) { return at(dtotal, 0, 0) * weight * at(errors, row, 0); })};
  };
  total.edge = {std::make_shared<Operation>("loss", std::vector{y.edge}, derive)};
  return total;
}

}  // namespace tape
