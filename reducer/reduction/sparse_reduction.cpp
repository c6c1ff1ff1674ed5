#include "reducer/reduction/sparse_reduction.hpp"

namespace gradsync::detail {
namespace {

std::map<ParameterId, SparseTable> make_tables(Backend& backend, const ParameterTable& table) {
  std::map<ParameterId, SparseTable> tables;
  for (ParameterId id = 0; id < table.size(); ++id) {
    if (table.is_sparse(id)) tables.try_emplace(id, backend, table, id);
  }
  return tables;
}

}  // namespace

SparseReduction::SparseReduction(Backend& backend, const ParameterTable& table, const ReducerOptions& options)
    : backend_(backend),
      averages_(options.op == ReduceOp::mean),
      tables_(make_tables(backend, table)),
      counts_(backend, tables_.size() * static_cast<std::size_t>(backend.context().size), DType::i64) {}

void SparseReduction::clear() {
  for (auto& [id, table] : tables_) table.clear();
}

Ticket SparseReduction::reduce(std::span<const double> weights, std::int64_t step) {
  const Context& context = backend_.context();
  const auto ranks = static_cast<std::size_t>(context.size);
  const Label label{.what = "the sparse rows", .step = step};
  // On the host the rows were copied at once, so they can be sorted while the buckets are still on their way.
  if (!context.device.is_host()) backend_.synchronize(backend_.submit({label, context.device}));

  auto counts = counts_.values<std::int64_t>();
  std::ranges::fill(counts, 0);
  for (auto own = static_cast<std::size_t>(context.rank); auto& [id, table] : tables_) {
    counts[own] = static_cast<std::int64_t>(table.coalesce(label));
    own += ranks;
  }
  counts_.reduce(label);
  counts = counts_.values<std::int64_t>();

  Ticket last = 0;
  for (auto& [id, table] : tables_) {
    last = table.gather_indices(counts.first(ranks), label);
    counts = counts.subspan(ranks);
  }
  backend_.synchronize(last);

  const double total = weights.empty() ? context.size : weights[ranks];
  for (auto& [id, table] : tables_) last = table.sum(weights, averages_ && total > 0 ? total : 1, label);
  return last;
}

std::size_t SparseReduction::sent_bytes() const {
  std::size_t total_bytes = 0;
  for (const auto& [id, table] : tables_) total_bytes += table.sent_bytes();
  return total_bytes;
}

}  // namespace gradsync::detail
