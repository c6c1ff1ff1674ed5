#pragma once

#include <map>

#include "comm/group/host_exchange.hpp"
#include "reducer/reduction/sparse_table.hpp"

namespace gradsync::detail {

/// Reduces all sparse parameters after a step's buckets. It is not a `BucketReduction`, because the host must wait to
/// learn the other ranks' row numbers before it can send any rows, and a launch must not wait. All tables share those
/// waits.
class SparseReduction {
 public:
  /// Collective. The arguments must outlive it.
  SparseReduction(Backend& backend, const ParameterTable& table, const ReducerOptions& options);

  [[nodiscard]] SparseTable& table(ParameterId id) { return tables_.at(id); }
  /// Drops the rows that have been added.
  void clear();

  /// Collective and blocking, but it does not wait for the last ticket, which it returns. The backend must already wait
  /// for the streams of the hooks. `weights` is empty, or has each rank's weight and then their total.
  Ticket reduce(std::span<const double> weights, std::int64_t step);
  /// How many bytes this rank sent in the last `reduce`.
  [[nodiscard]] std::size_t sent_bytes() const;

 private:
  Backend& backend_;
  bool averages_;
  std::map<ParameterId, SparseTable> tables_;
  /// For each table, how many rows each rank has.
  HostExchange counts_;
};

}  // namespace gradsync::detail
