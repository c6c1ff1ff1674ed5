#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/group/host_exchange.hpp"
#include "reducer/step/step_agreement.hpp"
#include "reducer/step/window.hpp"
#include "reducer/storage/gradient_store.hpp"

namespace gradsync::detail {

/// Computes the global norm of the reduced gradients. Each rank sums the squares of the slices that it would own if
/// they were sharded, so the ranks share the work, and the bits depend neither on `sharded` nor on the plan.
class NormReduction {
 public:
  /// Collective.
  NormReduction(Backend& backend, bool deterministic)
      : backend_(backend),
        on_host_(backend.allocate(2 * sizeof(double), Memory::control)),
        on_device_(backend.context().device.is_host() ? on_host_ : backend.allocate(2 * sizeof(double), Memory::group)),
        operation_{{"the norm"},
                   backend.context().device,
                   op::Norm{.deterministic = deterministic,
                            .result = static_cast<double*>(on_device_.get()),
                            .host_result = static_cast<double*>(on_host_.get())}} {}

  /// Call this after the step's buckets. `result_of(id)` returns the buffer that holds a reduced gradient.
  template <class ResultOf>
  Ticket submit(std::size_t parameter_count, ResultOf result_of, std::int64_t step, bool captured) {
    const Context& context = backend_.context();
    std::vector<Buffer>& inputs = std::get<op::Norm>(operation_.body).inputs;
    inputs.clear();
    for (ParameterId id = 0; id < parameter_count; ++id) {
      inputs.push_back(
          Slice::of(result_of(id), static_cast<std::size_t>(context.size), static_cast<std::size_t>(context.rank)));
    }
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
  std::shared_ptr<void> on_host_;
  std::shared_ptr<void> on_device_;
  Operation operation_;
};

/// Keeps corrupted gradients from an optimiser that is already on the stream. It owns the skip flag, and ends each step
/// with an `op::StepToken` where the backend needs one.
class StepGuard {
 public:
  /// Collective. `norm` may be empty.
  StepGuard(Backend& backend, const GradientStore& gradients, const Allocation& norm)
      : backend_(backend), operation_{.label = {"the step token"}, .device = backend.context().device} {
    const auto memory = operation_.device.is_host() ? Memory::control : Memory::group;
    skip_flag_ = Access::allocation(backend.allocate(sizeof(float), memory), sizeof(float), operation_.device);
    op::StepToken token{static_cast<float*>(skip_flag_.data()), static_cast<double*>(norm.data())};
    for (const auto& [dtype, segments] : gradients.zeroing()) {
      for (const Segment& segment : segments)
        token.gradients.push_back({nullptr, segment.to, segment.count * size_of(dtype)});
    }
    operation_.body = std::move(token);
  }

  [[nodiscard]] const Allocation& skip_flag() const { return skip_flag_; }
  [[nodiscard]] const Operation& operation() const { return operation_; }

  /// Makes a failed step zero the `Buffer` that `result_of(id)` returns, instead of each gradient buffer.
  template <class ResultOf>
  void set_results(std::size_t parameter_count, ResultOf result_of) {
    std::vector<Segment>& gradients = std::get<op::StepToken>(operation_.body).gradients;
    gradients.clear();
    for (ParameterId id = 0; id < parameter_count; ++id) {
      const Buffer result = result_of(id);
      gradients.push_back({nullptr, result.data, size_bytes(result)});
    }
  }
  /// Call this after all other collectives of the step.
  Ticket submit(std::int64_t step, bool captured) {
    operation_.label.step = step;
    operation_.captured = captured;
    return backend_.submit(operation_);
  }

 private:
  Backend& backend_;
  Allocation skip_flag_;
  Operation operation_;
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

/// The small collectives that go with a step's buckets. Each exists only if the options ask for it. They are launched
/// in this order: the agreement's weights, the buckets, the norm, the used map, the agreement's outcome, and the token.
struct StepCollectives {
  /// Collective.
  StepCollectives(Backend& backend, const ParameterTable& table, const GradientStore& store,
                  const ReducerOptions& options)
      : norm(options.compute_norm ? std::make_unique<NormReduction>(backend, options.deterministic) : nullptr),
        guard(backend, store, norm ? norm->buffer() : Allocation()),
        used_map(options.find_unused_parameters && backend.context().size > 1
                     ? std::make_unique<UsedMap>(backend, table.size())
                     : nullptr),
        agreement(options.step_agreement ? std::make_unique<StepAgreement>(backend, options.deterministic) : nullptr) {}

  std::unique_ptr<NormReduction> norm;
  StepGuard guard;
  std::unique_ptr<UsedMap> used_map;
  std::unique_ptr<StepAgreement> agreement;
};

}  // namespace gradsync::detail
