#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/group/backend.hpp"
#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

inline Buffer as_buffer(const Gradient& gradient) {
  return {gradient.data, gradient.count, gradient.dtype, gradient.device};
}

/// What `rank` of `ranks` receives of a gradient with `count` elements.
inline Shard shard_of(std::size_t count, const ReducerOptions& options, int ranks, int rank) {
  if (!options.sharded) return {0, count};
  const Slice slice = Slice::of(count, static_cast<std::size_t>(ranks), static_cast<std::size_t>(rank));
  return {slice.begin, slice.count};
}

/// What this rank has for a parameter when its bucket is launched.
struct LocalGradient {
  /// Whether a hook has fired for it since the last reduction.
  bool used = false;
  /// With staged storage, the caller's memory that the last hook named, or null.
  void* user_data = nullptr;
};

/// How this rank takes part in a step.
struct Contribution {
  double weight = 1;
  /// The caller gave up on the step, and may have released its staged gradients already.
  bool abandoned = false;

  [[nodiscard]] bool counts() const { return weight > 0 && !abandoned; }
};

/// Where the gradients live. Each has a *home*, where it is reduced and which never moves. With `inplace` the homes are
/// the caller's memory, and otherwise they lie in one arena. It uses a backend only while it is constructed.
class GradientStore {
 public:
  /// Rejects what the caller gave, or failed to give, for this storage. It involves no other rank.
  static void check(const ParameterTable& table, Storage storage, Device device);
  /// Rejects memory that cannot be the gradient of `id`.
  static void check(const char* call, const ParameterTable& table, ParameterId id, const Gradient& gradient,
                    Device device);

  /// Collective. The options must outlive it.
  GradientStore(Backend& backend, const ParameterTable& table, const ReducerOptions& options);

  [[nodiscard]] const Gradient& home(ParameterId id) const { return entries_[id].gradient; }

  [[nodiscard]] const Allocation& arena() const { return arena_; }

  /// The homes of `members`, merged where they are adjacent on every rank. The list has the same shape on all ranks.
  [[nodiscard]] std::vector<Buffer> ranges(std::span<const ParameterId> members) const;

  /// Where the result of a pass is. `reduced` is false if the pass only accumulated.
  [[nodiscard]] Gradient result(ParameterId id, const LocalGradient& local, bool reduced) const;
  /// Appends what must be copied into the home of `id` before it is reduced, and out of it afterwards.
  void add_copies(ParameterId id, const LocalGradient& local, const Contribution& contribution, Copies& copies) const;
  /// The segments that zero all homes, by type.
  [[nodiscard]] const auto& zeroing() const { return zeroing_; }

 private:
  struct Entry {
    Gradient gradient;
    /// The count with the padding that follows it in an arena. Padding is zero, and stays so by being reduced.
    std::size_t padded_count = 0;
    /// The parameter whose home begins where this one ends.
    std::optional<ParameterId> next{};
  };

  void lay_out_arena(Backend& backend, const ParameterTable& table, Memory memory);
  void link_neighbours();
  void keep_common_links(Backend& backend);

  const ReducerOptions& options_;
  int rank_;
  int world_size_;
  Allocation arena_;
  /// Kept, because releasing device memory waits for the whole device.
  std::unique_ptr<HostExchange> links_;
  std::vector<Entry> entries_;
  std::vector<std::pair<DType, std::vector<Segment>>> zeroing_;
};

}  // namespace gradsync::detail
