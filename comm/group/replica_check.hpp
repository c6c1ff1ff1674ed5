#pragma once

#include <optional>

#include "comm/base/hash.hpp"
#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

/// Compares buffers across the ranks by their digests, so that only a few bytes of each travel.
class ReplicaCheck {
 public:
  /// Collective.
  explicit ReplicaCheck(Backend& backend)
      : backend_(backend),
        digests_(backend.allocate(kMostDigests * sizeof(std::uint64_t), Memory::mapped)),
        extremes_(backend, 2 * kMostDigests, DType::i64),
        all_values_(backend, static_cast<std::size_t>(backend.context().size), DType::i64) {}

  /// Collective and blocking. The first call on a backend creates the `ReplicaCheck` that later calls reuse.
  static std::optional<Divergence> run(Backend& backend, std::span<const Buffer> buffers, Device device) {
    const std::lock_guard lock(backend.replica_mutex_);
    if (!backend.replica_check_) backend.replica_check_ = std::make_unique<ReplicaCheck>(backend);
    return backend.replica_check_->compare(buffers, device);
  }

 private:
  static constexpr Label kComparing{"compare_replicas"};
  static constexpr std::size_t kMostDigests = LocalWork::kMostDigests;

  std::optional<Divergence> compare(std::span<const Buffer> buffers, Device device) {
    if (backend_.context().size == 1) return std::nullopt;
    std::uint64_t layout = 0;
    for (const Buffer& buffer : buffers) layout = mix(layout, buffer.dtype, buffer.count);
    if (first_difference({&layout, 1})) {
      const std::vector<int> ranks = minority_ranks(layout);
      backend_.context()
          .wait(kComparing)
          .fail(fmt::format("the ranks' lists differ in length, types or counts; see {}", name_ranks(ranks)), ranks);
    }

    auto* const digests = static_cast<std::uint64_t*>(digests_.get());
    for (std::size_t first = 0; first < buffers.size(); first += kMostDigests) {
      const auto batch = buffers.subspan(first, std::min(kMostDigests, buffers.size() - first));
      Operation operation{kComparing, device};
      std::get<op::Compute>(operation.body).run = [digests, inputs = std::vector(batch.begin(), batch.end())](
                                                      LocalWork& work) { work.digest(inputs, digests); };
      backend_.synchronize(backend_.submit(operation));
      const std::span<const std::uint64_t> own(digests, batch.size());
      if (const auto index = first_difference(own)) return Divergence{first + *index, minority_ranks(own[*index])};
    }
    return std::nullopt;
  }

  /// Returns the index of the first value in `own` that differs between ranks.
  /// One max-allreduce of x and ~x gives both the maximum and the minimum of x, which are equal if all ranks agree.
  std::optional<std::size_t> first_difference(std::span<const std::uint64_t> own) {
    const auto values = extremes_.values<std::uint64_t>();
    for (std::size_t i = 0; i < own.size(); ++i) {
      values[2 * i] = own[i];
      values[(2 * i) + 1] = ~own[i];
    }
    backend_.synchronize(extremes_.reduce(kComparing));
    for (std::size_t i = 0; i < own.size(); ++i) {
      if (values[2 * i] != ~values[(2 * i) + 1]) return i;
    }
    return std::nullopt;
  }

  std::vector<int> minority_ranks(std::uint64_t own) {
    const auto values = all_values_.values<std::uint64_t>();
    std::ranges::fill(values, 0);
    values[static_cast<std::size_t>(backend_.context().rank)] = own;
    backend_.synchronize(all_values_.reduce(kComparing, {ReduceOp::sum}));
    return outvoted(group_by_value(std::vector<std::optional<std::uint64_t>>(values.begin(), values.end())));
  }

  Backend& backend_;
  std::shared_ptr<void> digests_;
  HostExchange extremes_;
  HostExchange all_values_;
};

}  // namespace gradsync::detail
