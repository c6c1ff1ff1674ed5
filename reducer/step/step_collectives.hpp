#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/group/host_exchange.hpp"
#include "reducer/reduction/sparse_reduction.hpp"
#include "reducer/step/step_agreement.hpp"
#include "reducer/step/window.hpp"
#include "reducer/storage/gradient_store.hpp"
#include "reducer/storage/lasting_memory.hpp"

namespace gradsync::detail {

/// Returns memory on the group's device, which is `earlier` if that is not empty.
inline std::shared_ptr<void> reuse_or_allocate(Backend& backend, const Allocation& earlier, std::size_t size_bytes) {
  if (earlier.data() != nullptr) return Access::memory(earlier);
  return backend.allocate(size_bytes, backend.context().device.is_host() ? Memory::control : Memory::group);
}

/// Computes the global norm of the reduced gradients. Each rank sums the squares of the elements that it is in charge
/// of, so the ranks share the work, and the bits do not depend on the plan.
class NormReduction {
 public:
  /// Collective. If `buffer` is not empty, it is used instead of a new one.
  NormReduction(Backend& backend, bool deterministic, const Allocation& buffer)
      : backend_(backend),
        on_device_(reuse_or_allocate(backend, buffer, 2 * sizeof(double))),
        on_host_(backend.context().device.is_host() ? on_device_
                                                    : backend.allocate(2 * sizeof(double), Memory::control)),
        operation_{{"the norm"},
                   backend.context().device,
                   op::Norm{.deterministic = deterministic,
                            .result = static_cast<double*>(on_device_.get()),
                            .host_result = static_cast<double*>(on_host_.get())}} {}

  /// Call this after the step's buckets. `part_of(id)` returns this rank's part of a reduced gradient.
  template <class PartOf>
  Ticket submit(std::size_t parameter_count, PartOf part_of, std::int64_t step, bool captured) {
    std::vector<Buffer>& inputs = std::get<op::Norm>(operation_.body).inputs;
    inputs.clear();
    for (ParameterId id = 0; id < parameter_count; ++id) inputs.push_back(part_of(id));
    operation_.label.step = step;
    operation_.captured = captured;
    return backend_.submit(operation_);
  }

  [[nodiscard]] Allocation buffer() const {
    return Access::allocation(on_device_, 2 * sizeof(double), operation_.device);
  }
  /// Call this only after the last `submit` has finished.
  [[nodiscard]] GradientNorm value() const {
    const auto* report = static_cast<const double*>(on_host_.get());
    return {report[0], report[1] == 0};
  }

 private:
  Backend& backend_;
  std::shared_ptr<void> on_device_;
  std::shared_ptr<void> on_host_;
  Operation operation_;
};

/// Keeps corrupted gradients from an optimiser that is already on the stream. It owns the skip flag, and ends each step
/// with an `op::StepToken` where the backend needs one.
class StepGuard {
 public:
  /// Collective. `norm` may be empty, and so may `skip_flag`, which is then allocated.
  StepGuard(Backend& backend, const GradientStore& gradients, const Allocation& norm, const Allocation& skip_flag)
      : backend_(backend), operation_{.label = {"the step token"}, .device = backend.context().device} {
    skip_flag_ =
        Access::allocation(reuse_or_allocate(backend, skip_flag, sizeof(float)), sizeof(float), operation_.device);
    op::StepToken token{static_cast<float*>(skip_flag_.data()), static_cast<double*>(norm.data())};
    for (const auto& [dtype, segments] : gradients.zeroing()) {
      for (const Segment& segment : segments)
        token.gradients.push_back({nullptr, segment.to, segment.count * size_of(dtype)});
    }
    operation_.body = std::move(token);
    bucket_token_ = operation_;
  }

  [[nodiscard]] const Allocation& skip_flag() const { return skip_flag_; }
  [[nodiscard]] const Operation& operation() const { return operation_; }

  /// Makes a failed step zero the `Buffer` that `result_of(id)` returns, instead of each gradient buffer.
  template <class ResultOf>
  void set_results(std::size_t parameter_count, ResultOf result_of) {
    std::vector<Segment>& gradients = std::get<op::StepToken>(operation_.body).gradients;
    gradients.clear();
    for (ParameterId id = 0; id < parameter_count; ++id) gradients.push_back(zeroing_of(result_of(id)));
  }
  /// Lets a bucket's results be used before the step ends. A failure zeroes the `result_of` its `members`.
  template <class ResultOf>
  Ticket submit_for_bucket(std::span<const ParameterId> members, ResultOf result_of, const Label& label,
                           bool captured) {
    std::vector<Segment>& gradients = std::get<op::StepToken>(bucket_token_.body).gradients;
    gradients.clear();
    for (const ParameterId id : members) gradients.push_back(zeroing_of(result_of(id)));
    bucket_token_.label = {"the token of bucket", label.index, label.step};
    bucket_token_.captured = captured;
    return backend_.submit(bucket_token_);
  }
  /// Call this after all other collectives of the step.
  Ticket submit(std::int64_t step, bool captured) {
    operation_.label.step = step;
    operation_.captured = captured;
    return backend_.submit(operation_);
  }

 private:
  static Segment zeroing_of(const Buffer& result) { return {nullptr, result.data, size_bytes(result)}; }

  Backend& backend_;
  Allocation skip_flag_;
  Operation operation_;
  Operation bucket_token_;
};

/// Finds which parameters any rank used in a window, like DDP's local used map. It needs `find_unused_parameters`.
class UsedMap {
 public:
  /// Collective.
  UsedMap(Backend& backend, std::size_t parameter_count) {
    // How many steps the host may be ahead before `finish` waits for the device.
    constexpr std::size_t kMaps = 4;
    for (std::size_t i = 0; i < kMaps; ++i) maps_.emplace_back(backend, parameter_count, DType::u8);
  }

  /// Waits until the map that `send` will write next is no longer in use.
  void await_free_map() { maps_[(current_ + 1) % maps_.size()].values<std::uint8_t>(); }
  Ticket send(const Window& window, std::int64_t step) {
    current_ = (current_ + 1) % maps_.size();
    const auto flags = maps_[current_].values<std::uint8_t>();
    for (ParameterId id = 0; id < flags.size(); ++id) flags[id] = window.used(id) ? 1 : 0;
    return maps_[current_].reduce({.what = "the used map", .step = step});
  }

  /// Waits for the last `send`, and returns whether any rank used the parameter.
  bool used_anywhere(ParameterId id) { return maps_[current_].values<std::uint8_t>()[id] != 0; }

 private:
  /// The maps rotate, because a host that runs ahead of its GPU writes one before the GPU has read the previous one.
  std::vector<HostExchange> maps_;
  std::size_t current_ = 0;
};

/// The collectives that go with a step's buckets. Each exists only if the options ask for it. They are launched
/// in this order: the agreement's weights, the buckets, the sparse rows, the norm, the used map, the agreement's
/// outcome, and the token.
struct StepCollectives {
  /// Collective.
  StepCollectives(Backend& backend, const ParameterTable& table, const GradientStore& store,
                  const ReducerOptions& options, const LastingMemory& memory)
      : norm(options.compute_norm ? std::make_unique<NormReduction>(backend, options.deterministic, memory.norm)
                                  : nullptr),
        guard(backend, store, norm ? norm->buffer() : Allocation(), memory.skip_flag),
        used_map(options.find_unused_parameters && backend.context().size > 1
                     ? std::make_unique<UsedMap>(backend, table.size())
                     : nullptr),
        agreement(options.step_agreement ? std::make_unique<StepAgreement>(backend, options.deterministic) : nullptr),
        sparse(table.any_sparse() ? std::make_unique<SparseReduction>(backend, table, options) : nullptr) {}

  std::unique_ptr<NormReduction> norm;
  StepGuard guard;
  std::unique_ptr<UsedMap> used_map;
  std::unique_ptr<StepAgreement> agreement;
  std::unique_ptr<SparseReduction> sparse;
};

}  // namespace gradsync::detail
