#include "reducer/buckets/shard_map.hpp"

#include <numeric>
#include <queue>

#include "comm/base/reject.hpp"

namespace gradsync {

Shard element_shard(std::size_t count, int world_size, int rank) {
  if (rank < 0 || rank >= world_size)
    detail::reject("element_shard: there is no rank {} in a group of {}", rank, world_size);
  const auto slice = detail::Slice::of(count, static_cast<std::size_t>(world_size), static_cast<std::size_t>(rank));
  return {slice.begin, slice.count};
}

std::vector<int> parameter_owners(const std::vector<Parameter>& parameters, int world_size) {
  if (world_size < 1) detail::reject("parameter_owners: the world size is {}", world_size);
  const detail::ParameterTable table(parameters);
  std::vector<ParameterId> largest_first(table.size());
  std::iota(largest_first.begin(), largest_first.end(), 0);
  std::ranges::stable_sort(largest_first, std::greater(), [&](ParameterId id) { return table.size_bytes(id); });

  using BytesAndRank = std::pair<std::size_t, int>;
  std::priority_queue<BytesAndRank, std::vector<BytesAndRank>, std::greater<>> loads;
  for (int rank = 0; rank < world_size && std::cmp_less(rank, table.size()); ++rank) loads.emplace(0, rank);
  std::vector<int> owners(table.size(), -1);
  for (const ParameterId id : largest_first) {
    if (table.is_sparse(id)) continue;
    const auto [size_bytes, rank] = loads.top();
    owners[id] = rank;
    loads.pop();
    loads.emplace(size_bytes + table.size_bytes(id), rank);
  }
  return owners;
}

namespace detail {

ShardMap::ShardMap(const ParameterTable& table, const ReducerOptions& options, int ranks)
    : table_(table), ranks_(ranks), sharded_(options.sharded) {
  if (sharded_ && options.shard_rule == ShardRule::whole_parameters)
    owners_ = parameter_owners(table.parameters(), ranks);
}

Shard ShardMap::in_charge(ParameterId id, int rank) const {
  if (owners_.empty()) return element_shard(table_.count(id), ranks_, rank);
  return {0, owners_[id] == rank ? table_.count(id) : 0};
}

Partition ShardMap::partition_of(std::span<const ParameterId> members) const {
  if (owners_.empty()) return Partition::shards();
  Partition partition = Partition::whole();
  for (const ParameterId id : members) partition.owners.push_back(owners_[id]);
  return partition;
}

}  // namespace detail
}  // namespace gradsync
