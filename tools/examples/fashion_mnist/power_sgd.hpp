// PowerSGD (Vogels, Karimireddy and Jaggi, 2019) as a communication hook, for f32 gradients in host memory.
//
// A gradient M of n rows and m columns is sent as two thin matrices, P (n x r) and Q (m x r), whose product P Q^T is
// close to it. One step of power iteration finds them, starting from the last step's Q. What the product misses is kept
// as the *error*, and added to the next gradient, so nothing is lost for good.
#pragma once

#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <span>

#include <gradsync/reducer.hpp>

namespace fashion {

class PowerSgd {
 public:
  /// `op` is the Reducer's, and `rank` is the r above.
  static gradsync::CommHook hook(const std::vector<gradsync::Parameter>& parameters, gradsync::ReduceOp op,
                                 std::size_t rank) {
    return {"PowerSGD of rank " + std::to_string(rank), PowerSgd(parameters, op, rank)};
  }

  void operator()(const gradsync::GradBucket& bucket, const gradsync::ProcessGroup& group) {
    std::vector<std::pair<Matrix*, float*>> compressed;
    std::vector<gradsync::Buffer> ps_and_vectors;
    std::vector<gradsync::Buffer> qs;
    for (std::size_t i = 0; i < bucket.parameters.size(); ++i) {
      const auto found = matrices_.find(bucket.parameters[i]);
      if (found == matrices_.end()) {
        ps_and_vectors.push_back(bucket.gradients[i]);
        continue;
      }
      Matrix& matrix = found->second;
      compressed.emplace_back(&matrix, static_cast<float*>(bucket.gradients[i].data));
      ps_and_vectors.push_back({matrix.p.data(), matrix.p.size()});
      qs.push_back({matrix.q.data(), matrix.q.size()});
    }
    // The waits block only the Reducer's thread, while backward goes on.
    for (const auto& [matrix, gradient] : compressed) matrix->find_p(gradient);
    group.allreduce(ps_and_vectors, {.op = op_}).wait();
    for (const auto& [matrix, gradient] : compressed) matrix->find_q();
    group.allreduce(qs, {.op = op_}).wait();
    const float own_share = op_ == gradsync::ReduceOp::sum ? 1 / static_cast<float>(group.size()) : 1;
    for (const auto& [matrix, gradient] : compressed) matrix->expand(gradient, own_share);
  }

 private:
  static float dot(std::span<const float> a, const float* b) { return std::inner_product(a.begin(), a.end(), b, 0.0F); }
  static void add(std::span<float> to, float factor, const float* from) {
    for (std::size_t i = 0; i < to.size(); ++i) to[i] += factor * from[i];
  }

  /// P and Q are stored column by column. From `find_p` to `expand`, `error` holds M: the old error plus the gradient.
  struct Matrix {
    std::size_t n, m, r;
    std::vector<float> error = std::vector<float>(n * m);
    std::vector<float> p = std::vector<float>(n * r);
    std::vector<float> q = std::vector<float>(m * r);

    std::span<float> row(std::size_t i) { return {&error[i * m], m}; }

    /// P = M Q
    void find_p(const float* gradient) {
      add(error, 1, gradient);
      for (std::size_t at = 0; at < p.size(); ++at) p[at] = dot(row(at % n), &q[at / n * m]);
    }
    /// Makes the columns of P orthonormal, and then Q = M^T P.
    void find_q() {
      std::ranges::fill(q, 0);
      for (std::size_t k = 0; k < r; ++k) {
        const std::span column(&p[k * n], n);
        for (std::size_t j = 0; j < k; ++j) add(column, -dot(column, &p[j * n]), &p[j * n]);
        const float length = std::sqrt(dot(column, column.data())) + 1e-20F;
        for (float& value : column) value /= length;
        for (std::size_t i = 0; i < n; ++i) add({&q[k * m], m}, column[i], row(i).data());
      }
    }
    /// The result is P Q^T, and the new error is what that leaves of M.
    void expand(float* gradient, float own_share) {
      std::fill_n(gradient, n * m, 0);
      for (std::size_t at = 0; at < p.size(); ++at) add({gradient + (at % n * m), m}, p[at], &q[at / n * m]);
      add(error, -own_share, gradient);
      // A gradient of zeros, Inf or NaN would leave the iteration stuck for ever.
      if (const float squares = dot(q, q.data()); !std::isnormal(squares)) restart(std::isfinite(squares));
    }
    /// The seed is the same on all ranks, as Q must be.
    void restart(bool keep_error) {
      if (!keep_error) std::ranges::fill(error, 0);
      std::ranges::generate(q,
                            [random = std::mt19937(n)]() mutable { return std::normal_distribution<float>()(random); });
    }
  };

  PowerSgd(const std::vector<gradsync::Parameter>& parameters, gradsync::ReduceOp op, std::size_t rank) : op_(op) {
    for (gradsync::ParameterId id = 0; id < parameters.size(); ++id) {
      const std::size_t count = gradsync::element_count(parameters[id]);
      if (parameters[id].shape.size() < 2 || count == 0) continue;
      const auto n = static_cast<std::size_t>(parameters[id].shape[0]);
      if ((n + (count / n)) * rank < count)
        matrices_.emplace(id, Matrix{n, count / n, rank}).first->second.restart(false);
    }
  }

  gradsync::ReduceOp op_;
  /// The state is kept by parameter, because the buckets are rebuilt. What has none is sent as it is.
  std::map<gradsync::ParameterId, Matrix> matrices_;
};

}  // namespace fashion
