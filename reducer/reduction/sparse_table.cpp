#include "reducer/reduction/sparse_table.hpp"

#include <numeric>

#include "comm/base/reject.hpp"
#include "comm/device/device_checks.hpp"
#include "comm/group/exchanges.hpp"

namespace gradsync::detail {

SparseTable::SparseTable(Backend& backend, const ParameterTable& table, ParameterId id)
    : backend_(backend),
      table_(table),
      id_(id),
      ranks_(static_cast<std::size_t>(backend.context().size)),
      self_(static_cast<std::size_t>(backend.context().rank)),
      table_rows_(static_cast<std::size_t>(table[id].shape[0])),
      width_(element_count(table[id]) / table_rows_),
      most_coalesced_(std::min(table[id].sparse_rows, table_rows_)),
      most_received_(ranks_ * std::min(most_coalesced_, ceil_div(table_rows_, ranks_))),
      offsets_(ranks_ + 1) {
  allocate();
}

void SparseTable::allocate() {
  const std::size_t most_given = table_[id_].sparse_rows;
  const std::size_t most_results = std::min(ranks_ * most_coalesced_, table_rows_);
  const auto values = [&](std::size_t rows) {
    return Buffer{nullptr, rows * width_, table_[id_].dtype, backend_.context().device};
  };
  const auto words = [&](std::size_t count) { return Buffer{nullptr, count, DType::i64, backend_.context().device}; };
  given_indices_ = words(most_given);
  given_values_ = values(most_given);
  coalesced_values_ = values(most_coalesced_);
  received_values_ = values(most_received_);
  result_values_ = values(most_results);
  gathered_.host = gathered_.device = words(ranks_ * most_coalesced_);
  distinct_.host = distinct_.device = words(most_results);
  starts_.host = starts_.device = words(most_results + 1);
  terms_.host = terms_.device =
      words(std::max(most_given, most_received_) * sizeof(kernels::RowTerm) / sizeof(std::int64_t));

  const auto lay_out = [&](Memory kind, std::initializer_list<Buffer*> buffers) {
    const auto room_for = [](const Buffer* buffer) { return round_up(size_bytes(*buffer), 256); };
    const auto total_bytes =
        std::transform_reduce(buffers.begin(), buffers.end(), std::size_t{0}, std::plus(), room_for);
    Allocation memory =
        Access::allocation(backend_.allocate(total_bytes, kind), total_bytes, backend_.context().device);
    auto* next = static_cast<std::byte*>(memory.data());
    for (Buffer* buffer : buffers) buffer->data = std::exchange(next, next + room_for(buffer));
    return memory;
  };
  device_memory_ = lay_out(Memory::group, {&given_values_, &coalesced_values_, &received_values_, &result_values_,
                                           &gathered_.device, &distinct_.device, &starts_.device, &terms_.device});
  pinned_memory_ =
      lay_out(Memory::mapped, {&given_indices_, &gathered_.host, &distinct_.host, &starts_.host, &terms_.host});
}

void SparseTable::check(const SparseRows& rows) const {
  const auto& [indices, values] = rows;
  if (indices.count == 0 && values.count == 0) return;
  const Device device = backend_.context().device;
  const auto check_part = [&](const char* name, const Buffer& given, std::size_t count, DType dtype) {
    if (given.count != count || given.dtype != dtype || given.device != device) {
      reject("mark_ready: the {} of {} rows of {} are {} {} elements on {}, but it was given {} {} elements on {}",
             name, indices.count, table_.quoted(id_), count, name_of(dtype), describe(device), given.count,
             name_of(given.dtype), describe(given.device));
    }
    check_buffer("mark_ready", given);
    check_address("mark_ready", given);
  };
  if (const std::size_t most = table_[id_].sparse_rows; indices.count > most - given_count_) {
    reject("mark_ready: {} was given {} rows on top of {} since the last reduction, but its `sparse_rows` is {}",
           table_.quoted(id_), indices.count, given_count_, most);
  }
  check_part("indices", indices, indices.count, DType::i64);
  check_part("values", values, indices.count * width_, table_[id_].dtype);
  // Numbers on a device can be checked only by `coalesce`.
  for (const std::int64_t row :
       std::span(static_cast<const std::int64_t*>(indices.data), device.is_host() ? indices.count : 0)) {
    if (!has_row(row)) reject("mark_ready: {} has no row {}, only {} in all", table_.quoted(id_), row, table_rows_);
  }
}

void SparseTable::add(const SparseRows& rows, Stream stream) {
  const auto copy = [&](const Buffer& from, const Buffer& to) {
    const Segment segment{from.data, to.data, from.count};
    backend_.local_work().copy_on(stream, {&segment, 1}, to.dtype);
  };
  const Shard free{given_count_, rows.indices.count};
  copy(rows.indices, part_of(given_indices_, free.begin, free.count));
  copy(rows.values, rows_of(given_values_, free));
  given_count_ += free.count;
}

void SparseTable::sort(std::span<const std::int64_t> indices) {
  const std::size_t count = indices.size();
  entries_.clear();
  for (std::size_t position = 0; position < count; ++position) entries_.emplace_back(indices[position], position);
  std::ranges::sort(entries_);
  runs_.clear();
  for (std::size_t i = 0; i < count; ++i) {
    if (i > 0 && entries_[i].first == entries_[i - 1].first) continue;
    distinct_.on_host<std::int64_t>()[runs_.size()] = entries_[i].first;
    runs_.push_back(i);
  }
  runs_.push_back(count);
}

template <class TermOf>
Ticket SparseTable::submit_sums(const Buffer& rows, const Buffer& results, Shard which, TermOf term_of, double divisor,
                                const Label& label) {
  const std::size_t first = runs_[which.begin];
  const std::size_t term_count = runs_[which.begin + which.count] - first;
  for (std::size_t i = 0; i <= which.count; ++i) starts_.on_host<std::uint64_t>()[i] = runs_[which.begin + i] - first;
  for (std::size_t i = 0; i < term_count; ++i)
    terms_.on_host<kernels::RowTerm>()[i] = term_of(entries_[first + i].second);

  const kernels::RowSum sum{rows.data,
                            rows_of(results, which).data,
                            width_,
                            which.count,
                            static_cast<const std::uint64_t*>(starts_.device.data),
                            static_cast<const kernels::RowTerm*>(terms_.device.data),
                            divisor};
  op::Compute compute;
  compute.copies.loads = {distinct_.upload(distinct_count() * sizeof(std::int64_t)),
                          starts_.upload((which.count + 1) * sizeof(std::uint64_t)),
                          terms_.upload(term_count * sizeof(kernels::RowTerm))};
  compute.run = [sum, dtype = rows.dtype](LocalWork& work) { work.sum_rows(sum, dtype); };
  return backend_.submit({label, backend_.context().device, std::move(compute)});
}

Ticket SparseTable::submit(op::Exchange exchange, const Label& label) {
  for (const PeerBuffer& message : exchange.sends) sent_bytes_ += size_bytes(message.buffer);
  exchange.signature.kind = Kind::collective;
  return backend_.submit({label, backend_.context().device, std::move(exchange)});
}

std::size_t SparseTable::coalesce(const Label& label) {
  const std::span given(static_cast<const std::int64_t*>(given_indices_.data), given_count_);
  if (const auto bad = std::ranges::find_if_not(given, [&](std::int64_t row) { return has_row(row); });
      bad != given.end()) {
    backend_.context().wait(label).fail(
        fmt::format("rank {} gave row {} of {}, which has {} rows", self_, *bad, table_.quoted(id_), table_rows_),
        {backend_.context().rank});
  }
  sent_bytes_ = 0;
  sort(given);
  const auto term_of = [](std::size_t position) { return kernels::RowTerm{position}; };
  submit_sums(given_values_, coalesced_values_, {0, distinct_count()}, term_of, 1, label);
  return distinct_count();
}

// What other ranks send is checked, because on NCCL a rank that aborts passes on stale data, and these numbers index
// memory.
void SparseTable::require_intact(bool intact, const Label& label) const {
  if (!intact)
    backend_.context().wait(label).fail_with_inquiry(
        fmt::format("rank {} received corrupted rows of {}, because another rank has failed or {}", self_,
                    table_.quoted(id_), kOrderRule),
        {});
}

Ticket SparseTable::gather_indices(std::span<const std::int64_t> counts, const Label& label) {
  require_intact(std::cmp_equal(counts[self_], distinct_count()), label);
  std::vector<Buffer> by_rank;
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    const auto count = static_cast<std::size_t>(counts[rank]);
    require_intact(count <= most_coalesced_, label);
    by_rank.push_back(part_of(gathered_.device, offsets_[rank], count));
    offsets_[rank + 1] = offsets_[rank] + count;
  }
  submit(op::allgatherv(part_of(distinct_.device, 0, distinct_count()), by_rank, backend_.context().rank), label);
  op::Compute download{DType::i64};
  download.copies.loads = {{gathered_.device.data, gathered_.host.data, offsets_.back()}};
  return backend_.submit({label, backend_.context().device, std::move(download)});
}

Shard SparseTable::rows_within(std::size_t rank, Shard part) const {
  const auto* gathered = gathered_.on_host<std::int64_t>();
  const auto position_of = [&](std::size_t index) {
    if (index == distinct_count()) return offsets_[rank + 1];
    return static_cast<std::size_t>(std::lower_bound(gathered + offsets_[rank], gathered + offsets_[rank + 1],
                                                     distinct_.on_host<std::int64_t>()[index]) -
                                    gathered);
  };
  return {position_of(part.begin), position_of(part.begin + part.count) - position_of(part.begin)};
}

Ticket SparseTable::sum(std::span<const double> weights, double divisor, const Label& label) {
  const std::span gathered(gathered_.on_host<const std::int64_t>(), offsets_.back());
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    const auto own = gathered.subspan(offsets_[rank], offsets_[rank + 1] - offsets_[rank]);
    const bool ascends = std::ranges::adjacent_find(own, std::greater_equal()) == own.end();
    require_intact(own.empty() || (ascends && has_row(own.front()) && has_row(own.back())), label);
  }
  sort(gathered);

  // With t rows in all and u in the union, the ranks together send (n - 1) t rows if each sums all, and else (n - 1) (t
  // / n + u).
  const std::size_t union_count = distinct_count();
  const bool each_sums_all =
      gathered.size() <= most_received_ && gathered.size() * (ranks_ - 1) <= union_count * ranks_;
  const auto part_summed_by = [&](std::size_t rank) {
    const std::size_t stride = ceil_div(union_count, ranks_);
    const std::size_t begin = std::min(union_count, rank * stride);
    return each_sums_all ? Shard{0, union_count} : Shard{begin, std::min(stride, union_count - begin)};
  };
  std::vector<Buffer> sent;
  std::vector<Buffer> received;
  std::vector<Buffer> sums;
  // Adding a rank's shift turns the position of one of its rows in `gathered` into that in `received_values_`.
  std::vector<std::size_t> shifts;
  for (std::size_t rank = 0, filled = 0; rank < ranks_; ++rank) {
    const Shard mine = rows_within(self_, part_summed_by(rank));
    const Shard theirs = rows_within(rank, part_summed_by(self_));
    sent.push_back(rows_of(coalesced_values_, {mine.begin - offsets_[self_], mine.count}));
    received.push_back(rows_of(received_values_, {filled, theirs.count}));
    sums.push_back(rows_of(result_values_, part_summed_by(rank)));
    shifts.push_back(filled - theirs.begin);
    filled += theirs.count;
  }
  submit(op::alltoallv(sent, received, backend_.context().rank), label);
  const auto term_of = [&](std::size_t position) {
    const auto rank = static_cast<std::size_t>(std::ranges::upper_bound(offsets_, position) - offsets_.begin()) - 1;
    return kernels::RowTerm{position + shifts[rank], weights.empty() ? 1 : weights[rank]};
  };
  const Ticket summed = submit_sums(received_values_, result_values_, part_summed_by(self_), term_of, divisor, label);
  return each_sums_all ? summed : submit(op::allgatherv(sums[self_], sums, backend_.context().rank), label);
}

SparseRows SparseTable::result() const {
  return {part_of(distinct_.device, 0, distinct_count()), rows_of(result_values_, {0, distinct_count()})};
}

}  // namespace gradsync::detail
