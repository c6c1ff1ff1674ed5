#pragma once

#include <span>
#include <vector>

#include "comm/group/backend.hpp"
#include "cuda_kernels/row_sum.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// The memory of one sparse parameter, and the stages of its reduction. `SparseReduction` runs those in order, and
/// waits between them.
///
/// A rank first *coalesces* its rows: it sorts them and sums duplicates in the order given. The ranks then gather each
/// other's row numbers, and so all know the *union*. The rows themselves go one of two ways, whichever sends less.
/// Either every rank gathers all of them and sums them. Or each rank sums an equal part of the union, and the ranks
/// gather the sums, which for a table whose rows are all used is a dense allreduce. Both add in rank order, and give
/// the same bits.
///
/// The host sorts row numbers, and the device sums rows. All memory is allocated at the start, for the most rows there
/// can be.
class SparseTable {
 public:
  /// Collective. The arguments must outlive it.
  SparseTable(Backend& backend, const ParameterTable& table, ParameterId id);

  /// Rejects rows that `add` cannot take.
  void check(const SparseRows& rows) const;
  /// Copies the rows, on `stream` if they are on a device.
  void add(const SparseRows& rows, Stream stream);
  void clear() { given_count_ = 0; }

  // Each stage needs the operations of the one before it to have finished.

  /// Coalesces this rank's rows, and returns how many are left. The copies of `add` must have finished.
  std::size_t coalesce(const Label& label);
  /// `counts` has what `coalesce` returned on each rank.
  Ticket gather_indices(std::span<const std::int64_t> counts, const Label& label);
  /// `weights` is empty, or has each rank's.
  Ticket sum(std::span<const double> weights, double divisor, const Label& label);

  [[nodiscard]] SparseRows result() const;
  /// Returns the memory of the longest result's values.
  [[nodiscard]] const Buffer& result_memory() const { return result_values_; }
  [[nodiscard]] const Allocation& arena() const { return device_memory_; }
  /// How many bytes this rank has sent since `coalesce`.
  [[nodiscard]] std::size_t sent_bytes() const { return sent_bytes_; }

 private:
  /// An array that the host writes or reads in pinned memory, and its copy for the device.
  struct Mirrored {
    Buffer host;
    Buffer device;

    template <class T>
    [[nodiscard]] T* on_host() const {
      return static_cast<T*>(host.data);
    }
    [[nodiscard]] Segment upload(std::size_t size_bytes) const { return {host.data, device.data, size_bytes}; }
  };

  /// A row's number in the table, and its position among the rows to be summed.
  using Entry = std::pair<std::int64_t, std::size_t>;

  void allocate();
  [[nodiscard]] bool has_row(std::int64_t row) const { return row >= 0 && std::cmp_less(row, table_rows_); }
  void require_intact(bool intact, const Label& label) const;
  /// Fills in `entries_`, `runs_` and `distinct_`.
  void sort(std::span<const std::int64_t> indices);
  [[nodiscard]] std::size_t distinct_count() const { return runs_.size() - 1; }
  /// Sums `which` of the distinct rows of the last `sort`. `term_of(position)` says where one of their rows is in
  /// `rows`.
  template <class TermOf>
  Ticket submit_sums(const Buffer& rows, const Buffer& results, Shard which, TermOf term_of, double divisor,
                     const Label& label);
  Ticket submit(op::Exchange exchange, const Label& label);
  [[nodiscard]] Buffer rows_of(const Buffer& values, Shard rows) const {
    return part_of(values, rows.begin * width_, rows.count * width_);
  }
  /// Returns the rows of `rank` that lie in `part` of the union. They count from the first of all ranks' rows.
  [[nodiscard]] Shard rows_within(std::size_t rank, Shard part) const;

  Backend& backend_;
  const ParameterTable& table_;
  ParameterId id_;
  std::size_t ranks_;
  std::size_t self_;
  std::size_t table_rows_;
  std::size_t width_;
  /// The most rows that a rank has after coalescing, and that it receives.
  std::size_t most_coalesced_;
  std::size_t most_received_;

  Allocation device_memory_;
  Allocation pinned_memory_;
  Buffer given_indices_;
  Buffer given_values_;
  Buffer coalesced_values_;
  Buffer received_values_;
  Buffer result_values_;
  /// The coalesced row numbers of all ranks, one rank after another.
  Mirrored gathered_;
  /// The distinct row numbers of the last `sort`: this rank's own, and later the union.
  Mirrored distinct_;
  /// See `kernels::RowSum`.
  Mirrored starts_;
  Mirrored terms_;

  std::size_t given_count_ = 0;
  std::size_t sent_bytes_ = 0;
  std::vector<Entry> entries_;
  /// Where each distinct number begins in `entries_`, and then the end.
  std::vector<std::size_t> runs_{0};
  /// Where each rank's numbers begin in `gathered_`, and then the end.
  std::vector<std::size_t> offsets_;
};

}  // namespace gradsync::detail
