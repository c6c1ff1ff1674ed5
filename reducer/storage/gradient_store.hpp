#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/group/backend.hpp"
#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/shard_map.hpp"

namespace gradsync::detail {

inline Buffer as_buffer(const Gradient& gradient) {
  return {gradient.data, gradient.count, gradient.dtype, gradient.device};
}

/// What this rank has for a parameter when its bucket is launched.
struct LocalGradient {
  /// Whether a hook has fired for it since the last reduction.
  bool used = false;
  /// With staged storage, this is the gradient that the caller passed to the last hook, or null.
  void* user_data = nullptr;
};

/// How this rank takes part in a step.
struct Contribution {
  double weight = 1;
  /// The caller gave up on the step, and may have released its staged gradients already.
  bool abandoned = false;

  [[nodiscard]] bool counts() const { return weight > 0 && !abandoned; }
};

/// Gives each parameter a *gradient buffer*, in which it is reduced and whose address never changes. With `inplace`
/// storage that is the caller's memory, and otherwise a part of one arena. Only the constructor uses the backend.
class GradientStore {
 public:
  /// Rejects `Parameter::gradient` if it is missing, superfluous or overlapping for this storage. It is not collective.
  static void check(const ParameterTable& table, Storage storage, Device device);
  /// Rejects memory that cannot be the gradient of `id`.
  static void check(const char* call, const ParameterTable& table, ParameterId id, const Gradient& gradient,
                    Device device);

  /// Collective. The table and the options must outlive it. `dense` says that a `DenseReduction` will reduce the
  /// buckets. If `arena` is not empty, it is that of the same Reducer in an earlier group.
  GradientStore(Backend& backend, const ParameterTable& table, const ReducerOptions& options, bool dense,
                Allocation arena = {});

  /// Takes such an arena out of the other ranks' reach. No operation may use it any more.
  void stop_sharing() const { sharing_.reset(); }

  [[nodiscard]] const Gradient& buffer_of(ParameterId id) const { return entries_[id].gradient; }

  [[nodiscard]] const ShardMap& shards() const { return shards_; }
  [[nodiscard]] const Allocation& arena() const { return arena_; }

  /// Returns the buffers of `members`, merged where they are adjacent on every rank, so all ranks get the same counts.
  [[nodiscard]] std::vector<Buffer> ranges(std::span<const ParameterId> members) const;

  /// Returns where the caller finds a gradient after a pass. `reduced` is false if the pass only accumulated.
  [[nodiscard]] Gradient result(ParameterId id, const LocalGradient& local, bool reduced) const;
  /// Appends what must be copied into the buffer of `id` before it is reduced, and out of it afterwards.
  void add_copies(ParameterId id, const LocalGradient& local, const Contribution& contribution, Copies& copies) const;
  /// Returns the segments that zero all gradient buffers, grouped by type.
  [[nodiscard]] const auto& zeroing() const { return zeroing_; }

 private:
  struct Entry {
    Gradient gradient;
    /// The count including an arena's alignment padding. Padding is zero on all ranks, so reducing it keeps it zero.
    std::size_t padded_count = 0;
    /// The parameter whose buffer begins where this one ends, on every rank.
    std::optional<ParameterId> next{};
  };

  void lay_out_arena(Backend& backend, const ParameterTable& table, Memory memory);
  void link_neighbours();
  void keep_common_links(Backend& backend);

  const ReducerOptions& options_;
  int rank_;
  int world_size_;
  ShardMap shards_;
  Allocation arena_;
  mutable std::shared_ptr<void> sharing_;
  /// Kept until destruction, because freeing device memory synchronises the device.
  std::unique_ptr<HostExchange> links_;
  std::vector<Entry> entries_;
  std::vector<std::pair<DType, std::vector<Segment>>> zeroing_;
};

}  // namespace gradsync::detail
