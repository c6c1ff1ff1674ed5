#pragma once

#include <deque>

#include "tools/cli/common/memory.hpp"
#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {

/// The rows that the hooks of one pass add to a sparse gradient.
class RowSet {
 public:
  RowSet(const Memory& memory, const Parameter& parameter)
      : memory_(&memory), table_rows_(parameter.shape[0]), width_(row_width(parameter)), dtype_(parameter.dtype) {}

  /// Makes up the rows of each of a pass's hooks. It frees those of the pass before, so that must be over.
  void write(std::span<const Addend> addends) {
    owned_.clear();
    hooks_.clear();
    for (const Addend& addend : addends) {
      const std::vector<std::int64_t> rows = rows_of(addend, table_rows_);
      const SparseRows& made =
          hooks_.emplace_back(allocate(rows.size(), DType::i64), allocate(rows.size() * width_, dtype_));
      if (!rows.empty()) memory_->copy(made.indices.data, rows.data(), rows.size() * sizeof(rows[0]));
      memory_->for_each_chunk({made.values.data, made.values.count, dtype_}, Memory::Access::write,
                              [&](const HostChunk& chunk) { accumulate(chunk, {&addend, 1}, true); });
      memory_->wait();
    }
  }

  /// Returns the rows of the next hook.
  SparseRows fire() {
    const SparseRows rows = hooks_.front();
    hooks_.pop_front();
    return rows;
  }

 private:
  Buffer allocate(std::size_t count, DType dtype) {
    return {owned_.emplace_back(memory_->allocate(count * size_of(dtype))).get(), count, dtype, memory_->device()};
  }

  const Memory* memory_;
  std::int64_t table_rows_;
  std::size_t width_;
  DType dtype_;
  std::vector<std::shared_ptr<std::byte>> owned_;
  std::deque<SparseRows> hooks_;
};

}  // namespace gradsync::cli
