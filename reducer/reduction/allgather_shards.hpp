#pragma once

#include <map>

#include "comm/base/reject.hpp"
#include "comm/group/submit.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// Implements `Reducer::allgather_shards`: checks `parameters` and, if `sharded`, gathers them type by type.
inline Work allgather_shards(const std::shared_ptr<Backend>& backend, const ParameterTable& table, bool sharded,
                             Buffers parameters, const std::optional<Stream>& stream) {
  constexpr const char* kCall = "allgather_shards";
  Operation operation = checked_operation(*backend, kCall, {}, parameters);
  if (parameters.size() != table.size())
    reject("{}: there are {} buffers for {} parameters", kCall, parameters.size(), table.size());
  std::map<DType, std::vector<Buffer>> by_type;
  for (ParameterId id = 0; id < table.size(); ++id) {
    const Buffer& buffer = parameters[id];
    if (buffer.count == 0) continue;
    if (buffer.count != table.count(id)) {
      reject("{}: {} has {} elements, but its buffer has {}", kCall, table.quoted(id), table.count(id), buffer.count);
    }
    if (sharded) by_type[buffer.dtype].push_back(buffer);
  }
  // Operations finish in order, so the last one's `Work` stands for all.
  Work work;
  for (auto& [dtype, buffers] : by_type) {
    operation.body = op::AllgatherShards{dtype, std::move(buffers)};
    work = submit_after(backend, operation, stream);
  }
  return work;
}

}  // namespace gradsync::detail
