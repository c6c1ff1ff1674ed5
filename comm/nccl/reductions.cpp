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

bool must_pack(const Packer::Reduction& recipe) {
  return recipe.wire != recipe.dtype || recipe.in_rank_order != nullptr;
}

// ncclAvg multiplies each term by 1/n rounded to the terms' own type, which for 16 bits is a bias of up to 0.4%. On
// one rank, some releases of NCCL skip the last elements of an average.
bool nccl_can_average(DType dtype, const Arithmetic& arithmetic, std::size_t ranks) {
  const bool unbiased = wide_type(dtype) == dtype || std::has_single_bit(ranks);
  return arithmetic.op == ReduceOp::mean && arithmetic.scale == 1 && ranks > 1 && unbiased;
}

}  // namespace

Packer::Reduction Reductions::recipe_for(const op::Reduction& reduction, bool sums_only) const {
  const Arithmetic& arithmetic = reduction.arithmetic;
  const DType dtype = reduction.dtype;
  Packer::Reduction recipe{dtype, arithmetic.wire_type(dtype, summation_on(stream_.ranks())), nccl_op(arithmetic.op)};
  if (!is_floating(dtype) || !arithmetic.adds()) return recipe;
  if (arithmetic.deterministic) {
    recipe.in_rank_order = &reduction;
    return recipe;
  }
  const bool weighted = reduction.weights != nullptr;
  const bool copied_anyway = reduction.copies.loads_everything || recipe.wire != dtype;
  if (!copied_anyway && !weighted && !sums_only && nccl_can_average(dtype, arithmetic, stream_.ranks())) return recipe;
  recipe.op = ncclSum;
  recipe.transform.scale = arithmetic.scale / (weighted ? 1 : arithmetic.divisor(stream_.context().size));
  if (weighted) {
    recipe.transform.weight = reduction.weights + stream_.self();
    recipe.transform.total = arithmetic.op == ReduceOp::mean ? reduction.weights + stream_.ranks() : nullptr;
  }
  return recipe;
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
    Buffer& target = targets_.emplace_back(target_of(Buffer{loads[i].to, loads[i].count, reduction.dtype}));
    if (stores[i].count > 0) target.data = stores[i].to;
  }
}

void Reductions::launch(const op::Allreduce& allreduce, bool sums_only) {
  Packer::Reduction recipe = recipe_for(allreduce, sums_only);
  const auto is_small = [&](const Buffer& buffer) { return size_bytes(buffer) < unpacked_bytes_ / 8; };
  const auto small_calls =
      std::ranges::count_if(allreduce.buffers, [&](auto& b) { return b.count > 0 && is_small(b); });
  const bool pack_small = std::cmp_greater(small_calls, kMostSmallCalls);
  const bool pack_all = must_pack(recipe) || (pack_small && allreduce.copies.loads_everything);
  clear_lists();
  for (const Buffer& buffer : allreduce.buffers) {
    if (pack_all || (pack_small && is_small(buffer))) {
      sources_.push_back(buffer);
      continue;
    }
    stream_.add(
        {Call::Function::all_reduce, buffer.data, buffer.data, buffer.count, nccl_type(buffer.dtype), recipe.op});
    if (scales(recipe.transform)) scaled_.push_back({buffer.data, buffer.data, buffer.count});
  }
  if (total_count(sources_) == 0) return launch_direct(allreduce, recipe.transform);
  targets_ = sources_;
  recipe.scaled_in_place = scaled_;
  recipe.small_scratch = !pack_all;
  begin_packing(allreduce, std::identity());
  packer_.allreduce(sources_, targets_, recipe);
}

bool Reductions::scatters_directly(const op::ReduceScatter& scatter, const Buffer& buffer) const {
  if (scatter.partition == Partition::blocks) return true;
  return !scatter.copies.loads_everything && size_bytes(buffer) >= unpacked_bytes_ &&
         (stream_.ranks() <= kMostDirectOwners || has_equal_shards(buffer, stream_.ranks()));
}

void Reductions::launch(const op::ReduceScatter& scatter, bool sums_only) {
  Packer::Reduction recipe = recipe_for(scatter, sums_only);
  const std::size_t ranks = stream_.ranks();
  const bool blocks = scatter.partition == Partition::blocks;
  clear_lists();
  for (std::size_t i = 0; i < scatter.buffers.size(); ++i) {
    const Buffer& buffer = scatter.buffers[i];
    const Buffer& output = scatter.outputs[i];
    if (must_pack(recipe) || !scatters_directly(scatter, buffer)) {
      sources_.push_back(buffer);
      targets_.push_back(output);
      continue;
    }
    const ncclDataType_t type = nccl_type(buffer.dtype);
    if (blocks || has_equal_shards(buffer, ranks)) {
      stream_.add({Call::Function::reduce_scatter, buffer.data, output.data, output.count, type, recipe.op});
    } else {
      for (std::size_t owner = 0; owner < ranks; ++owner) {
        const Buffer shard = Slice::of(buffer, ranks, owner);
        stream_.add(
            {Call::Function::reduce, shard.data, shard.data, shard.count, type, recipe.op, static_cast<int>(owner)});
      }
    }
    // Blocks are the caller's and may only be read, so their sum is scaled afterwards, in the output.
    const Buffer& scaled = blocks ? output : buffer;
    if (scales(recipe.transform) && scaled.count > 0) scaled_.push_back({scaled.data, scaled.data, scaled.count});
  }
  if (total_count(sources_) > 0) {
    recipe.scaled_in_place = scaled_;
    begin_packing(scatter, [&](const Buffer& home) { return Slice::of(home, ranks, stream_.self()); });
    shards_.assign(sources_, scatter.partition, ranks);
    packer_.reduce_scatter(shards_, targets_, recipe);
  } else if (blocks) {
    stream_.launch();
    stream_.copy(scaled_, scatter.dtype, recipe.transform);
  } else {
    launch_direct(scatter, recipe.transform);
  }
}

}  // namespace gradsync::detail::nccl
