#pragma once

#include <map>

#include "comm/base/reject.hpp"
#include "comm/group/submit.hpp"
#include "reducer/buckets/shard_map.hpp"

namespace gradsync::detail {

/// One call of `Reducer::allgather_shards` or `Reducer::allgather_in_forward_order`.
class ShardGather {
 public:
  /// Checks `parameters`. All arguments must outlive it.
  ShardGather(const char* call, const std::shared_ptr<Backend>& backend, const ParameterTable& table,
              const ShardMap* shards, Buffers parameters, const std::optional<Stream>& stream)
      : backend_(backend),
        table_(table),
        shards_(shards),
        parameters_(parameters),
        stream_(stream),
        operation_(checked_operation(*backend, call, {}, parameters)) {
    if (parameters.size() != table.size())
      reject("{}: there are {} buffers for {} parameters", call, parameters.size(), table.size());
    for (ParameterId id = 0; id < table.size(); ++id) {
      const std::size_t count = element_count(table[id]);
      if (parameters[id].count == 0 || parameters[id].count == count) continue;
      reject("{}: {} has {} elements, but its buffer has {}", call, table.quoted(id), count, parameters[id].count);
    }
  }

  Work all_at_once() { return gather(0, table_.size()); }

  /// Returns a `Work` for each parameter. Small parts let forward follow closely behind, but each costs a collective.
  std::vector<Work> in_parts() {
    constexpr std::size_t kMostParts = 32;
    constexpr std::size_t kLeastPartBytes = std::size_t{1} << 20;
    std::size_t total_bytes = 0;
    for (ParameterId id = 0; id < table_.size(); ++id) total_bytes += sent_bytes(id);
    const std::size_t limit_bytes = std::max(kLeastPartBytes, total_bytes / kMostParts);

    std::vector<Work> works;
    std::size_t part_bytes = 0;
    for (ParameterId end = 1; end <= table_.size(); ++end) {
      part_bytes += sent_bytes(end - 1);
      // A part also ends before a parameter that fills one by itself, so that earlier layers need not wait for that.
      if (end < table_.size() && part_bytes < limit_bytes && sent_bytes(end) < limit_bytes) continue;
      works.resize(end, gather(works.size(), end));
      part_bytes = 0;
    }
    return works;
  }

 private:
  [[nodiscard]] std::size_t sent_bytes(ParameterId id) const {
    return table_.is_sparse(id) ? 0 : size_bytes(parameters_[id]);
  }

  /// Gathers the parameters [first, end), type by type.
  Work gather(ParameterId first, ParameterId end) {
    if (shards_ == nullptr) return {};
    std::map<DType, std::vector<ParameterId>> by_type;
    for (ParameterId id = first; id < end; ++id) {
      if (sent_bytes(id) > 0) by_type[parameters_[id].dtype].push_back(id);
    }
    // Operations finish in order, so the last one's `Work` stands for all.
    Work work;
    for (const auto& [dtype, members] : by_type) {
      auto& gather =
          operation_.body.emplace<op::AllgatherShards>(dtype, std::vector<Buffer>(), shards_->partition_of(members));
      for (const ParameterId id : members) {
        gather.buffers.push_back(parameters_[id]);
        gather.contents = mix(gather.contents, id);
      }
      work = submit_after(backend_, operation_, stream_);
    }
    return work;
  }

  const std::shared_ptr<Backend>& backend_;
  const ParameterTable& table_;
  /// Null without `sharded`.
  const ShardMap* shards_;
  Buffers parameters_;
  std::optional<Stream> stream_;
  Operation operation_;
};

}  // namespace gradsync::detail
