#pragma once

#include "comm/group/submit.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// `Reducer::allgather_shards`: checks `parameters` against the table and, if `sharded`, gathers them type by type.
Work allgather_shards(const std::shared_ptr<Backend>& backend, const ParameterTable& table, bool sharded,
                      Buffers parameters, const std::optional<Stream>& stream);

}  // namespace gradsync::detail
