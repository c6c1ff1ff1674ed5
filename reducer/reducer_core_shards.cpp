// What `sharded` adds between passes.
#include <bit>

#include "comm/base/reject.hpp"
#include "comm/group/submit.hpp"
#include "reducer/step/step_runner.hpp"

namespace gradsync::detail {

Shard ReducerCore::shard(ParameterId id, std::optional<int> rank) const {
  table_.check_id("shard", id);
  const int owner = rank.value_or(context().rank);
  if (owner < 0 || owner >= context().size)
    reject("shard: there is no rank {} in a group of {}", owner, context().size);
  return shard_of(table_.count(id), options_, context().size, owner);
}

Work ReducerCore::allgather_shards(BufferList parameters, const StreamOptions& options) {
  constexpr const char* kCall = "allgather_shards";
  check_group(false);
  // Among a pass's buckets, its place in the order would depend on each rank's hooks.
  if (phase_ == Phase::in_pass) reject("{}: a pass is running; call `finish` first", kCall);
  Operation operation = make_operation(*backend_, Kind::gather_shards, BufferList(nullptr, 0), parameters, kCall);
  if (operation.outputs.size() != table_.size()) {
    reject("{}: there are {} buffers for {} parameters", kCall, operation.outputs.size(), table_.size());
  }
  unsigned types = 0;
  for (ParameterId id = 0; id < table_.size(); ++id) {
    const Buffer& buffer = operation.outputs[id];
    if (buffer.count == 0) continue;
    if (buffer.count != table_.count(id)) {
      reject("{}: {} has {} elements, but its buffer has {}", kCall, table_.quoted(id), table_.count(id), buffer.count);
    }
    types |= 1U << static_cast<unsigned>(buffer.dtype);
  }
  // Operations finish in order, so the last one's `Work` stands for all.
  Work work;
  for (; options_.sharded && types != 0; types &= types - 1) {
    operation.dtype = static_cast<DType>(std::countr_zero(types));
    operation.outputs.clear();
    for (const Buffer& buffer : parameters) {
      if (buffer.dtype == operation.dtype && buffer.count > 0) operation.outputs.push_back(buffer);
    }
    work = issue(backend_, operation, options.stream);
  }
  return work;
}

}  // namespace gradsync::detail
