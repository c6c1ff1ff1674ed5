#include "comm/nccl/launcher.hpp"

#include <array>
#include <bit>

namespace gradsync::detail::nccl {
namespace {

using Function = Call::Function;

/// An allreduce of more small buffers than this packs them. NCCL joins up to about so many calls at little cost.
constexpr std::size_t kMostSmallCalls = 16;
/// Shards of unequal length take an `ncclReduce` for each owner. Beyond so many, packing them is cheaper.
constexpr std::size_t kMostOwnersInPlace = 16;

ncclRedOp_t nccl_op(ReduceOp op) {
  static constexpr std::array kOps{ncclSum, ncclAvg, ncclMin, ncclMax};
  return kOps.at(static_cast<std::size_t>(op));
}

bool scales(const kernels::Transform& transform) { return transform.scale != 1 || transform.weight != nullptr; }

bool divides_evenly(const Buffer& buffer, std::size_t ranks) {
  return buffer.count == ranks * Slice::stride(buffer.count, ranks);
}

}  // namespace

Launcher::Launcher(const Context& context, const std::shared_ptr<Communicator>& communicator,
                   std::shared_ptr<void> signals, const Tuning& tuning, bool captured)
    : stream_(context, communicator, captured),
      pipeline_(stream_, tuning, communicator->settings().max_kernel_blocks, captured),
      packer_(stream_, pipeline_, tuning),
      checks_(stream_, std::move(signals)),
      unpacked_bytes_(tuning.unpacked_bytes) {}

void Launcher::forget_tables() {
  stream_.kernels().forget_tables();
  pipeline_.forget_tables();
}

void Launcher::wait_stream(Stream stream) {
  followed_.record(stream);
  followed_.make_stream_wait(stream_.view());
  pipeline_.wait_stream(followed_);
}

std::size_t Launcher::launch(const Operation& operation, const Terms& terms, const Wait& wait) {
  stream_.begin_operation({.wait = &wait, .may_block = terms.may_block});
  dispatch(operation, terms, wait.label());
  if (terms.confirmed) checks_.confirm(operation, wait.label());
  return stream_.queue_entries();
}

void Launcher::rehearse(std::span<const Operation* const> operations, bool sums_only, const Wait& wait) {
  stream_.begin_operation({.wait = &wait, .rehearsal = true});
  pipeline_.set_aside([&] {
    for (const Operation* operation : operations) dispatch(*operation, {sums_only}, wait.label());
  });
}

void Launcher::dispatch(const Operation& operation, const Terms& terms, const Label& label) {
  sums_only_ = terms.sums_only;
  // Only what all ranks do may drain the pipeline.
  const bool drains = is_collective(operation.kind) && !operation.until_token;
  if (drains) pipeline_.drain();
  if (terms.compared != nullptr && is_collective(operation.kind)) checks_.compare(*terms.compared, label);
  switch (operation.kind) {
    case Kind::local:
      stream_.copy(operation.loads, operation.dtype);
      return stream_.copy(operation.stores, operation.dtype);
    case Kind::digest: return digest(operation);
    case Kind::send:
    case Kind::recv: return send_or_receive(operation, terms.compared != nullptr, label);
    case Kind::barrier: return;  // The comparison is all that it takes.
    case Kind::token: return checks_.check_step(operation, terms.history, label);
    case Kind::norm: return norm(operation);
    case Kind::allgather:
    case Kind::alltoall: return exchange_blocks(operation);
    case Kind::allreduce:
    case Kind::reduce_shards: reduce(operation); break;
    case Kind::reduce_scatter: reduce_scatter(operation); break;
    case Kind::gather_shards: gather_shards(operation); break;
    case Kind::broadcast: broadcast(operation); break;
  }
  if (drains) pipeline_.drain();
  if (!operation.loads_everything) stream_.copy(operation.stores, operation.dtype);
}

// ncclAvg multiplies each term by 1/n rounded to the terms' own type, which for 16 bits is a bias of up to 0.4%.
bool Launcher::nccl_can_average(DType dtype, const Arithmetic& arithmetic) const {
  const bool unbiased = wide_type(dtype) == dtype || std::has_single_bit(stream_.ranks());
  // On one rank, some releases of NCCL skip the last elements of an average.
  return arithmetic.op == ReduceOp::mean && arithmetic.scale == 1 && stream_.ranks() > 1 && unbiased && !sums_only_;
}

Packer::Reduction Launcher::reduction_of(const Operation& operation, DType dtype) const {
  const Arithmetic& arithmetic = operation.arithmetic;
  Packer::Reduction reduction{dtype, dtype, nccl_op(arithmetic.op)};
  if (!is_floating(dtype) || !arithmetic.adds()) return reduction;
  if (arithmetic.deterministic) {
    reduction.in_rank_order = &operation;
    // The owner sums in f32 anyway, so 16-bit data travels as it is.
    if (dtype == DType::f32) reduction.wire = arithmetic.wire.value_or(dtype);
    return reduction;
  }
  // NCCL adds f16 in f16, where a mean would overflow if it were divided last, and lose small values if first.
  reduction.wire = dtype == DType::f16 && stream_.ranks() > 1 ? DType::f32 : arithmetic.wire.value_or(dtype);
  const bool weighted = operation.weights != nullptr;
  const bool copied_anyway = operation.loads_everything || reduction.wire != dtype;
  if (!copied_anyway && !weighted && nccl_can_average(dtype, arithmetic)) return reduction;

  reduction.op = ncclSum;
  reduction.transform.scale = arithmetic.scale / (weighted ? 1 : arithmetic.divisor(stream_.context().size));
  if (weighted) {
    reduction.transform.weight = operation.weights + stream_.self();
    reduction.transform.total = arithmetic.op == ReduceOp::mean ? operation.weights + stream_.ranks() : nullptr;
  }
  return reduction;
}

bool Launcher::reduces_in_place(const Operation& operation, const Buffer& buffer, bool pack_small) const {
  if (operation.kind == Kind::allreduce) return !pack_small || size_bytes(buffer) >= unpacked_bytes_ / 8;
  return !operation.loads_everything && size_bytes(buffer) >= unpacked_bytes_ &&
         (stream_.ranks() <= kMostOwnersInPlace || divides_evenly(buffer, stream_.ranks()));
}

void Launcher::add_reduction_in_place(Kind kind, const Buffer& buffer, ncclRedOp_t op) {
  const std::size_t ranks = stream_.ranks();
  const ncclDataType_t type = nccl_type(buffer.dtype);
  if (kind == Kind::allreduce)
    return stream_.add({Function::all_reduce, buffer.data, buffer.data, buffer.count, type, op});
  if (divides_evenly(buffer, ranks)) {
    const Buffer own = Slice::of(buffer, ranks, stream_.self());
    return stream_.add({Function::reduce_scatter, buffer.data, own.data, own.count, type, op});
  }
  for (std::size_t owner = 0; owner < ranks; ++owner) {
    const Buffer shard = Slice::of(buffer, ranks, owner);
    stream_.add({Function::reduce, shard.data, shard.data, shard.count, type, op, static_cast<int>(owner)});
  }
}

// Each buffer is either reduced where it lies or packed. One kernel packs the latter and scales the former, and one
// NCCL group takes both.
void Launcher::reduce(const Operation& operation) {
  Packer::Reduction reduction = reduction_of(operation, operation.dtype);
  const auto small_buffers = std::ranges::count_if(operation.outputs, [&](const Buffer& buffer) {
    return buffer.count > 0 && !reduces_in_place(operation, buffer, true);
  });
  const bool pack_small = std::cmp_greater(small_buffers, operation.kind == Kind::allreduce ? kMostSmallCalls : 0);
  const bool pack_all = reduction.wire != reduction.dtype || reduction.in_rank_order != nullptr ||
                        (pack_small && operation.loads_everything);
  in_place_.clear();
  sources_.clear();
  segments_.clear();
  for (const Buffer& buffer : operation.outputs) {
    (!pack_all && reduces_in_place(operation, buffer, pack_small) ? in_place_ : sources_).push_back(buffer);
  }
  for (const Buffer& buffer : in_place_) {
    add_reduction_in_place(operation.kind, buffer, reduction.op);
    if (scales(reduction.transform)) segments_.push_back({buffer.data, buffer.data, buffer.count});
  }
  if (total_count(sources_) > 0) {
    reduction.scaled_in_place = segments_;
    reduction.small_scratch = operation.kind == Kind::allreduce && !pack_all;
    return reduce_packed(operation, reduction);
  }
  if (operation.loads_everything) {
    stream_.copy(operation.loads, operation.dtype, reduction.transform);
  } else {
    stream_.copy(operation.loads, operation.dtype);
    stream_.copy(segments_, operation.dtype, reduction.transform);
  }
  stream_.launch();
  if (operation.loads_everything) stream_.copy(operation.stores, operation.dtype);
}

// Where the loads and stores are a whole copy, packing and unpacking take their place.
void Launcher::reduce_packed(const Operation& operation, const Packer::Reduction& reduction) {
  const bool sharded = operation.kind == Kind::reduce_shards;
  if (operation.loads_everything) {
    sources_.clear();
    targets_.clear();
    for (const Segment& load : operation.loads) {
      sources_.push_back({const_cast<void*>(load.from), load.count, operation.dtype});
      targets_.push_back({load.to, load.count, operation.dtype});
    }
  } else {
    targets_ = sources_;
  }
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    if (sharded) targets_[i] = Slice::of(targets_[i], stream_.ranks(), stream_.self());
    if (operation.loads_everything && operation.stores[i].count > 0) targets_[i].data = operation.stores[i].to;
  }
  pipeline_.begin_operation(operation.loads_everything ? std::span<const Segment>() : operation.loads, operation.dtype);
  if (!sharded) return packer_.allreduce(sources_, targets_, reduction);
  shards_.assign(sources_, stream_.ranks());
  packer_.reduce_scatter(shards_, targets_, reduction);
}

// The input is not ours to scale, so a mean that NCCL cannot form is summed and then scaled in the output.
void Launcher::reduce_scatter(const Operation& operation) {
  const auto is_packed = [](const Packer::Reduction& reduction) {
    return reduction.wire != reduction.dtype || reduction.in_rank_order != nullptr;
  };
  for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
    const Buffer& output = operation.outputs[i];
    const Packer::Reduction reduction = reduction_of(operation, output.dtype);
    if (is_packed(reduction)) continue;
    stream_.add({Function::reduce_scatter, operation.inputs[i].data, output.data, output.count, nccl_type(output.dtype),
                 reduction.op});
  }
  stream_.launch();
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    sources_.clear();
    targets_.clear();
    segments_.clear();
    for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
      const Buffer& output = operation.outputs[i];
      if (output.dtype != dtype || output.count == 0) continue;
      sources_.push_back(operation.inputs[i]);
      targets_.push_back(output);
      segments_.push_back({output.data, output.data, output.count});
    }
    const Packer::Reduction reduction = reduction_of(operation, dtype);
    if (is_packed(reduction) && !targets_.empty()) {
      pipeline_.begin_operation({}, dtype);
      shards_.assign_blocks(sources_, stream_.ranks());
      packer_.reduce_scatter(shards_, targets_, reduction);
    } else if (scales(reduction.transform)) {
      stream_.copy(segments_, dtype, reduction.transform);
    }
  }
}

void Launcher::gather_shards(const Operation& operation) {
  sources_.clear();
  for (const Buffer& buffer : operation.outputs) {
    if (divides_evenly(buffer, stream_.ranks()) && size_bytes(buffer) >= unpacked_bytes_) {
      const Buffer own = Slice::of(buffer, stream_.ranks(), stream_.self());
      stream_.add({Function::all_gather, own.data, buffer.data, own.count, nccl_type(buffer.dtype)});
    } else {
      sources_.push_back(buffer);
    }
  }
  if (total_count(sources_) == 0) return stream_.launch();
  pipeline_.begin_operation({}, operation.dtype);
  shards_.assign(sources_, stream_.ranks());
  packer_.all_gather(shards_, operation.dtype);
}

void Launcher::broadcast(const Operation& operation) {
  if (stream_.ranks() == 1) return;
  const auto is_small = [&](const Buffer& buffer) { return buffer.count > 0 && size_bytes(buffer) < unpacked_bytes_; };
  const bool packs = std::ranges::count_if(operation.outputs, is_small) > 1;
  sources_.clear();
  for (const Buffer& buffer : operation.outputs) {
    if (packs && is_small(buffer)) {
      sources_.push_back(as_bytes(buffer));
    } else {
      stream_.add(
          {Function::broadcast, buffer.data, buffer.data, size_bytes(buffer), ncclUint8, ncclSum, operation.peer});
    }
  }
  if (!packs) return stream_.launch();
  pipeline_.begin_operation({}, DType::u8);
  packer_.broadcast(sources_, operation.peer);
}

void Launcher::exchange_blocks(const Operation& operation) {
  for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
    const Buffer& input = operation.inputs[i];
    void* const output = operation.outputs[i].data;
    if (operation.kind == Kind::allgather) {
      stream_.add({Function::all_gather, input.data, output, input.count, nccl_type(input.dtype)});
    } else {
      const std::size_t block = input.count / stream_.ranks();
      stream_.add_all_to_all({input.data, block, input.dtype}, block, output);
    }
  }
  stream_.launch();
}

void Launcher::send_or_receive(const Operation& operation, bool compared, const Label& label) {
  if (compared) checks_.compare_message(operation, label);
  const bool sends = operation.kind == Kind::send;
  for (const Buffer& buffer : sends ? operation.inputs : operation.outputs) {
    stream_.add({sends ? Function::send : Function::recv, buffer.data, buffer.data, buffer.count,
                 nccl_type(buffer.dtype), ncclSum, operation.peer});
  }
  stream_.launch();
}

void Launcher::norm(const Operation& operation) {
  const Buffer subtotals = stream_.kernels().sum_squares(operation.inputs);
  subtotals_.outputs.assign(1, subtotals);
  subtotals_.arithmetic = operation.arithmetic;
  if (stream_.ranks() > 1) reduce(subtotals_);
  pipeline_.drain();
  cuda::check(
      kernels::take_root(static_cast<const double*>(subtotals.data), static_cast<double*>(operation.outputs[0].data),
                         static_cast<double*>(operation.report), cuda::native(stream())),
      "the norm kernel");
}

void Launcher::digest(const Operation& operation) {
  const Buffer digests = stream_.kernels().digest(operation.inputs);
  const Segment to_host{digests.data, operation.report, digests.count};
  stream_.copy({&to_host, 1}, digests.dtype);
}

}  // namespace gradsync::detail::nccl
