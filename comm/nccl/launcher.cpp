#include "comm/nccl/launcher.hpp"

#include <array>
#include <bit>
#include <cmath>

namespace gradsync::detail::nccl {
namespace {

ncclRedOp_t nccl_op(ReduceOp op) {
  static constexpr std::array kOps{ncclSum, ncclAvg, ncclMin, ncclMax};
  return kOps.at(static_cast<std::size_t>(op));
}

constexpr double kLargestF16 = 65504;

/// The largest f16 that `ranks` can each contribute without their sum passing f16's largest. Rounding a term up past
/// it would turn the mean of finite gradients into Inf.
double largest_f16_term(std::size_t ranks) {
  const double share = kLargestF16 / static_cast<double>(ranks);
  const double spacing = std::ldexp(1.0, std::ilogb(share) - 10);
  return std::floor(share / spacing) * spacing;
}

void stamp(std::atomic<Clock::time_point>& when, Stream stream) {
  const auto write = [](void* target) { *static_cast<std::atomic<Clock::time_point>*>(target) = Clock::now(); };
  cuda::check(cudaLaunchHostFunc(cuda::native(stream), write, &when), "cudaLaunchHostFunc");
}

}  // namespace

Launcher::Launcher(Context context, Communicator& communicator, const Tuning& tuning, bool captured)
    : context_(std::move(context)),
      communicator_(communicator),
      kernels_(context_, stream(), communicator.settings().max_kernel_blocks, captured),
      ranks_(static_cast<std::size_t>(context_.size)),
      self_(static_cast<std::size_t>(context_.rank)),
      slot_bytes_(round_up(ceil_div(tuning.round_bytes, ranks_), 64 * sizeof(double))),
      unpacked_bytes_(tuning.unpacked_bytes) {}

void Launcher::keep_memory_forever() const {
  keep_forever(scratch_);
  kernels_.keep_memory_forever();
}

void Launcher::launch(const Operation& operation, bool sums_only, const Wait& wait) {
  sums_only_ = sums_only;
  if (operation.timing) stamp(operation.timing->started, stream());
  switch (operation.kind) {
    case Kind::local:
      kernels_.copy(operation.loads, operation.dtype);
      kernels_.copy(operation.stores, operation.dtype);
      break;
    case Kind::barrier:
    case Kind::allreduce: allreduce(operation, wait); break;
    case Kind::broadcast: broadcast(operation, wait); break;
    case Kind::reduce_scatter: reduce_scatter(operation, wait); break;
    case Kind::reduce_shards: reduce_packed(operation, wait); break;
    case Kind::gather_shards: gather_shards(operation, wait); break;
    case Kind::norm: norm(operation, wait); break;
    case Kind::digest: digest(operation); break;
    default: communicator_.launch(wait, [&](ncclComm_t handle) { move_data(handle, operation); });
  }
  if (operation.timing) stamp(operation.timing->done, stream());
}

// ncclAvg multiplies each term by 1/n rounded to the terms' own type, which for 16 bits is a bias of up to 0.4%.
bool Launcher::nccl_can_average(DType dtype, const Arithmetic& arithmetic) const {
  const bool unbiased = wide_type(dtype) == dtype || std::has_single_bit(ranks_);
  // On one rank, some releases of NCCL skip the last elements of an average.
  return arithmetic.op == ReduceOp::mean && arithmetic.scale == 1 && ranks_ > 1 && unbiased && !sums_only_;
}

void Launcher::allreduce(const Operation& operation, const Wait& wait) {
  const Arithmetic& arithmetic = operation.arithmetic;
  const bool sums_floats = is_floating(operation.dtype) && arithmetic.adds();
  if (sums_floats && (arithmetic.deterministic || arithmetic.wire)) return reduce_packed(operation, wait);

  const bool scale_first = sums_floats && (operation.loads_everything || operation.weights != nullptr ||
                                           !nccl_can_average(operation.dtype, arithmetic));
  if (scale_first) {
    load_scaled(operation);
  } else {
    kernels_.copy(operation.loads, operation.dtype);
  }
  communicator_.launch(wait, [&](ncclComm_t handle) {
    for (const Buffer& buffer : operation.outputs) {
      if (buffer.count == 0) continue;
      check(ncclAllReduce(buffer.data, buffer.data, buffer.count, nccl_type(buffer.dtype),
                          scale_first ? ncclSum : nccl_op(arithmetic.op), handle, stream_.get()),
            "ncclAllReduce");
    }
  });
  kernels_.copy(operation.stores, operation.dtype);
}

kernels::Transform Launcher::scaling(const Operation& operation, DType wire) const {
  const Arithmetic& arithmetic = operation.arithmetic;
  const bool mean = arithmetic.op == ReduceOp::mean;
  const bool weighted = operation.weights != nullptr;
  kernels::Transform transform{.scale = arithmetic.scale / (weighted ? 1 : arithmetic.divisor(context_.size))};
  if (weighted) {
    transform.weight = operation.weights + context_.rank;
    transform.total = mean ? operation.weights + ranks_ : nullptr;
  }
  // An f32 gradient that is too large for the wire must become Inf, and not be held to the limit.
  if (operation.dtype == DType::f16 && wire == DType::f16 && mean && std::abs(arithmetic.scale) <= 1) {
    // A share is known only on the device, so its limit leaves room for being rounded up.
    transform.limit = weighted ? kLargestF16 * (1 - 0x1p-10) : largest_f16_term(ranks_);
  }
  return transform;
}

void Launcher::load_scaled(const Operation& operation) {
  const kernels::Transform transform = scaling(operation, operation.dtype);
  if (operation.loads_everything) {
    kernels_.copy(operation.loads, operation.dtype, operation.dtype, transform);
    return;
  }
  kernels_.copy(operation.loads, operation.dtype);
  if (transform.scale == 1 && transform.weight == nullptr) return;
  for (const Buffer& buffer : operation.outputs) segments_.push_back({buffer.data, buffer.data, buffer.count});
  copy_noted(operation.dtype, operation.dtype, transform);
}

void Launcher::reduce_scatter(const Operation& operation, const Wait& wait) {
  const Arithmetic& arithmetic = operation.arithmetic;
  // The input is not ours to scale, so whatever NCCL cannot do by itself is summed here. The traffic is the same.
  const auto summed_here = [&](DType dtype) {
    const bool plain_sum = arithmetic.op == ReduceOp::sum && arithmetic.scale == 1;
    return is_floating(dtype) && arithmetic.adds() &&
           (arithmetic.deterministic || !(plain_sum || nccl_can_average(dtype, arithmetic)));
  };
  communicator_.launch(wait, [&](ncclComm_t handle) {
    for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
      const Buffer& output = operation.outputs[i];
      if (output.count == 0 || summed_here(output.dtype)) continue;
      check(ncclReduceScatter(operation.inputs[i].data, output.data, output.count, nccl_type(output.dtype),
                              nccl_op(arithmetic.op), handle, stream_.get()),
            "ncclReduceScatter");
    }
  });
  for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
    const Buffer& output = operation.outputs[i];
    if (!summed_here(output.dtype)) continue;
    const std::size_t width = size_of(output.dtype);
    for (std::size_t begin = 0; begin < output.count; begin += slot_bytes_ / width) {
      const Buffer terms{bytes_of(operation.inputs[i]) + (begin * width),
                         std::min(slot_bytes_ / width, output.count - begin), output.dtype};
      sum_in_rank_order(terms, output.count, bytes_of(output) + (begin * width), operation, wait);
    }
  }
}

void Launcher::norm(const Operation& operation, const Wait& wait) {
  const Buffer subtotals = kernels_.sum_squares(operation.inputs);
  subtotals_.outputs.assign(1, subtotals);
  subtotals_.arithmetic = operation.arithmetic;
  if (ranks_ > 1) allreduce(subtotals_, wait);
  cuda::check(
      kernels::take_root(static_cast<const double*>(subtotals.data), static_cast<double*>(operation.outputs[0].data),
                         static_cast<double*>(operation.report), stream_.get()),
      "the norm kernel");
}

void Launcher::digest(const Operation& operation) {
  const Buffer digests = kernels_.digest(operation.inputs);
  segments_.push_back({digests.data, operation.report, digests.count});
  copy_noted(digests.dtype, digests.dtype);
}

void Launcher::exchange(ncclComm_t handle, const Buffer& first_sent, std::size_t stride, void* received) const {
  const ncclDataType_t type = nccl_type(first_sent.dtype);
  const std::size_t count = first_sent.count;
  for (int peer = 0; peer < context_.size; ++peer) {
    const std::size_t step_bytes = static_cast<std::size_t>(peer) * size_of(first_sent.dtype);
    check(ncclSend(bytes_of(first_sent) + (stride * step_bytes), count, type, peer, handle, stream_.get()), "ncclSend");
    check(ncclRecv(static_cast<std::byte*>(received) + (count * step_bytes), count, type, peer, handle, stream_.get()),
          "ncclRecv");
  }
}

void Launcher::move_data(ncclComm_t handle, const Operation& operation) const {
  cudaStream_t stream = stream_.get();
  const auto& buffers = operation.inputs.empty() ? operation.outputs : operation.inputs;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    const ncclDataType_t type = nccl_type(buffer.dtype);
    if (buffer.count == 0) continue;
    if (operation.kind == Kind::allgather) {
      check(ncclAllGather(buffer.data, operation.outputs[i].data, buffer.count, type, handle, stream), "ncclAllGather");
    } else if (operation.kind == Kind::alltoall) {
      const std::size_t block = buffer.count / ranks_;
      exchange(handle, {buffer.data, block, buffer.dtype}, block, operation.outputs[i].data);
    } else if (operation.kind == Kind::send) {
      check(ncclSend(buffer.data, buffer.count, type, operation.peer, handle, stream), "ncclSend");
    } else {
      check(ncclRecv(buffer.data, buffer.count, type, operation.peer, handle, stream), "ncclRecv");
    }
  }
}

}  // namespace gradsync::detail::nccl
