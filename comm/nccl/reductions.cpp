#include "comm/nccl/reductions.hpp"

#include <array>
#include <bit>

namespace gradsync::detail::nccl {
namespace {

/// An allreduce of more small buffers than this packs them. NCCL fuses up to about so many calls at little cost.
constexpr std::size_t kMostSmallCalls = 16;
/// Shards of unequal length take an `ncclReduce` for each owner. Beyond so many owners, packing is cheaper.
constexpr std::size_t kMostDirectOwners = 16;

ncclRedOp_t nccl_op(ReduceOp op) {
  static constexpr std::array kOps{ncclSum, ncclAvg, ncclMin, ncclMax};
  return kOps.at(static_cast<std::size_t>(op));
}

bool scales(const kernels::Transform& transform) { return transform.scale != 1 || transform.weight != nullptr; }

bool must_pack(const Packer::Reduction& params) {
  return params.wire != params.dtype || params.in_rank_order != nullptr;
}

// ncclAvg multiplies each term by 1/n rounded to the terms' own type, which for 16 bits is a bias of up to 0.4%. On
// one rank, some releases of NCCL skip the last elements of an average.
bool nccl_can_average(DType dtype, const Arithmetic& arithmetic, std::size_t ranks) {
  const bool unbiased = wide_type(dtype) == dtype || std::has_single_bit(ranks);
  return arithmetic.op == ReduceOp::mean && arithmetic.scale == 1 && ranks > 1 && unbiased;
}

}  // namespace

Packer::Reduction Reductions::params_for(const op::Reduction& reduction, bool avoid_avg) const {
  const Arithmetic& arithmetic = reduction.arithmetic;
  const DType dtype = reduction.dtype;
  Packer::Reduction params{dtype, arithmetic.wire_type(dtype, summation_on(stream_.ranks())), nccl_op(arithmetic.op)};
  if (!is_floating(dtype) || !arithmetic.adds()) return params;
  if (arithmetic.deterministic) {
    params.in_rank_order = &reduction;
    return params;
  }
  const bool weighted = reduction.weights != nullptr;
  const bool copied_anyway = reduction.copies.loads_everything || params.wire != dtype;
  if (!copied_anyway && !weighted && !avoid_avg && nccl_can_average(dtype, arithmetic, stream_.ranks())) return params;
  params.op = ncclSum;
  params.transform.scale = arithmetic.scale / (weighted ? 1 : arithmetic.divisor(stream_.context().size));
  if (weighted) {
    params.transform.weight = reduction.weights + stream_.self();
    params.transform.total = arithmetic.op == ReduceOp::mean ? reduction.weights + stream_.ranks() : nullptr;
  }
  return params;
}

void Reductions::clear_lists() {
  scaled_.clear();
  sources_.clear();
  targets_.clear();
}

void Reductions::launch_direct(const op::Reduction& reduction, const kernels::Transform& transform) {
  const Copies& copies = reduction.copies;
  if (copies.loads_everything) {
    stream_.copy(copies.loads, reduction.dtype, transform);
  } else {
    stream_.copy(copies.loads, reduction.dtype);
    stream_.copy(scaled_, reduction.dtype, transform);
  }
  stream_.launch();
  if (copies.loads_everything) stream_.copy(copies.stores, reduction.dtype);
}

template <class TargetOf>
void Reductions::begin_packing(const op::Reduction& reduction, TargetOf target_of) {
  const auto& [loads, stores, loads_everything] = reduction.copies;
  pipeline_.begin_operation(loads_everything ? std::span<const Segment>() : loads, reduction.dtype);
  if (!loads_everything) return;
  sources_.clear();
  targets_.clear();
  for (std::size_t i = 0; i < loads.size(); ++i) {
    sources_.push_back({const_cast<void*>(loads[i].from), loads[i].count, reduction.dtype});
    Buffer& target = targets_.emplace_back(target_of(i, Buffer{loads[i].to, loads[i].count, reduction.dtype}));
    if (stores[i].count > 0) target.data = stores[i].to;
  }
}

void Reductions::launch(const op::Allreduce& allreduce, bool avoid_avg) {
  Packer::Reduction params = params_for(allreduce, avoid_avg);
  const auto is_small = [&](const Buffer& buffer) { return size_bytes(buffer) < unpacked_bytes_ / 8; };
  const auto small_calls =
      std::ranges::count_if(allreduce.buffers, [&](auto& b) { return b.count > 0 && is_small(b); });
  const bool pack_small = std::cmp_greater(small_calls, kMostSmallCalls);
  const bool pack_all = must_pack(params) || (pack_small && allreduce.copies.loads_everything);
  clear_lists();
  for (const Buffer& buffer : allreduce.buffers) {
    if (pack_all || (pack_small && is_small(buffer))) {
      sources_.push_back(buffer);
      continue;
    }
    stream_.add(
        {Call::Function::all_reduce, buffer.data, buffer.data, buffer.count, nccl_type(buffer.dtype), params.op});
    if (scales(params.transform)) scaled_.push_back({buffer.data, buffer.data, buffer.count});
  }
  if (total_count(sources_) == 0) return launch_direct(allreduce, params.transform);
  targets_ = sources_;
  params.scaled_in_place = scaled_;
  params.small_scratch = !pack_all;
  begin_packing(allreduce, [](std::size_t /*index*/, const Buffer& buffer) { return buffer; });
  packer_.allreduce(sources_, targets_, params);
}

bool Reductions::scatters_directly(const op::ReduceScatter& scatter, const Buffer& buffer) const {
  if (!scatter.consumes_buffers) return true;
  const bool few_calls = scatter.partition.rule == Partition::Rule::whole || stream_.ranks() <= kMostDirectOwners ||
                         has_equal_shards(buffer, stream_.ranks());
  return !scatter.copies.loads_everything && size_bytes(buffer) >= unpacked_bytes_ && few_calls;
}

void Reductions::add_direct_scatter(const op::ReduceScatter& scatter, std::size_t index, ncclRedOp_t op) {
  const std::size_t ranks = stream_.ranks();
  const Buffer& buffer = scatter.buffers[index];
  const Buffer& output = scatter.outputs[index];
  const ncclDataType_t type = nccl_type(buffer.dtype);
  const Partition::Rule rule = scatter.partition.rule;
  if (rule == Partition::Rule::blocks || (rule == Partition::Rule::shards && has_equal_shards(buffer, ranks))) {
    return stream_.add({Call::Function::reduce_scatter, buffer.data, output.data, output.count, type, op});
  }
  for (std::size_t owner = 0; owner < ranks; ++owner) {
    const Buffer part = scatter.partition.part(index, buffer, ranks, owner);
    stream_.add({Call::Function::reduce, part.data, part.data, part.count, type, op, static_cast<int>(owner)});
  }
}

void Reductions::launch(const op::ReduceScatter& scatter, bool avoid_avg) {
  Packer::Reduction params = params_for(scatter, avoid_avg);
  clear_lists();
  packed_partition_.start_selection(scatter.partition);
  for (std::size_t i = 0; i < scatter.buffers.size(); ++i) {
    const Buffer& buffer = scatter.buffers[i];
    if (must_pack(params) || !scatters_directly(scatter, buffer)) {
      sources_.push_back(buffer);
      targets_.push_back(scatter.outputs[i]);
      packed_partition_.select(scatter.partition, i);
      continue;
    }
    add_direct_scatter(scatter, i, params.op);
    // A user's inputs are read-only, so the output is scaled afterwards instead.
    const Buffer& scaled = scatter.consumes_buffers ? buffer : scatter.outputs[i];
    if (scales(params.transform) && scaled.count > 0) scaled_.push_back({scaled.data, scaled.data, scaled.count});
  }
  if (total_count(sources_) > 0) {
    params.scaled_in_place = scaled_;
    begin_packing(scatter, [&](std::size_t index, const Buffer& buffer) {
      return scatter.partition.part(index, buffer, stream_.ranks(), stream_.self());
    });
    shards_.assign(sources_, packed_partition_, stream_.ranks());
    const bool whole = scatter.partition.rule == Partition::Rule::whole;
    packer_.reduce_scatter(shards_, targets_, params, whole ? Packer::Sending::by_owner : Packer::Sending::padded);
  } else if (scatter.consumes_buffers) {
    launch_direct(scatter, params.transform);
  } else {
    stream_.launch();
    stream_.copy(scaled_, scatter.dtype, params.transform);
  }
}

}  // namespace gradsync::detail::nccl
