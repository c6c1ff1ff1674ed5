#pragma once

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// One rank's weights in a sharded replay. A made-up optimiser writes each rank's shards, and the ranks gather them.
class WeightSet {
 public:
  WeightSet(const Memory& memory, const std::vector<Parameter>& parameters) : memory_(memory) {
    for (const Parameter& parameter : parameters) {
      // Every rank updates a sparse parameter by itself, so that is never gathered.
      const std::size_t count = parameter.sparse_rows > 0 ? 0 : element_count(parameter);
      owned_.push_back(memory.allocate(count * size_of(parameter.dtype)));
      buffers_.push_back({owned_.back().get(), count, parameter.dtype, memory.device()});
    }
  }

  [[nodiscard]] const std::vector<Buffer>& buffers() const { return buffers_; }

  /// Gives this rank's shards new values, which all ranks can derive.
  void update(const Reducer& reducer) {
    ++updates_;
    for (ParameterId id = 0; id < buffers_.size(); ++id) {
      const Addend addend = values_of(id);
      memory_.for_each_chunk(weight(id), buffers_[id].count > 0 ? reducer.shard(id) : Shard(), Memory::Access::write,
                             [&](const HostChunk& chunk) { accumulate(chunk, {&addend, 1}, true); });
    }
    memory_.wait();
  }

  /// Returns how many elements do not have the values of the last `update`.
  [[nodiscard]] std::uint64_t count_wrong() const {
    std::uint64_t wrong = 0;
    for (ParameterId id = 0; id < buffers_.size(); ++id) {
      const Addend addend = values_of(id);
      const std::span<const Addend> only(&addend, 1);
      memory_.for_each_chunk(weight(id), Memory::Access::read,
                             [&](const HostChunk& chunk) { wrong += compare(chunk, {&only, 1}, true).wrong; });
    }
    return wrong;
  }

 private:
  [[nodiscard]] Gradient weight(ParameterId id) const {
    return {buffers_[id].data, buffers_[id].count, buffers_[id].dtype};
  }
  [[nodiscard]] Addend values_of(ParameterId id) const {
    return {.values = {}, .seed = (updates_ * buffers_.size()) + id};
  }

  const Memory& memory_;
  std::vector<std::shared_ptr<std::byte>> owned_;
  std::vector<Buffer> buffers_;
  std::uint64_t updates_ = 0;
};

}  // namespace gradsync::cli
