#pragma once

#include <span>
#include <vector>

#include "comm/base/shards.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// Says which rank is in charge of which elements. With `sharded` only that rank receives their result. Without, the
/// ranks still divide work in this way, such as the norm.
class ShardMap {
 public:
  /// The table must outlive it.
  ShardMap(const ParameterTable& table, const ReducerOptions& options, int ranks);

  /// Returns the elements of a dense parameter that `rank` is in charge of.
  [[nodiscard]] Shard in_charge(ParameterId id, int rank) const;
  /// Returns the elements of a dense parameter whose result `rank` receives.
  [[nodiscard]] Shard received(ParameterId id, int rank) const {
    return sharded_ ? in_charge(id, rank) : Shard{0, table_.count(id)};
  }
  /// Returns how a list with a buffer for each of `members` is divided.
  [[nodiscard]] Partition partition_of(std::span<const ParameterId> members) const;

 private:
  const ParameterTable& table_;
  int ranks_;
  bool sharded_;
  /// This is empty unless parameters are owned whole.
  std::vector<int> owners_;
};

inline Buffer part_of(const Buffer& buffer, Shard shard) { return part_of(buffer, shard.begin, shard.count); }

}  // namespace gradsync::detail
