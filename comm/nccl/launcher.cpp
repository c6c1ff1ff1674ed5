#include "comm/nccl/launcher.hpp"

#include <array>
#include <bit>
#include <cmath>

#include "comm/cuda/kernel_calls.hpp"

namespace gradsync::detail::nccl {
namespace {

ncclDataType_t nccl_type(DType dtype) {
  static constexpr std::array kTypes{ncclFloat64, ncclFloat32, ncclFloat16, ncclBfloat16,
                                     ncclInt64,   ncclInt32,   ncclUint8};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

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

Launcher::Launcher(Context context, Communicator& communicator, Stream stream, const Tuning& tuning)
    : context_(std::move(context)),
      communicator_(communicator),
      stream_(stream),
      ranks_(static_cast<std::size_t>(context_.size)),
      slot_bytes_(round_up(ceil_div(tuning.round_bytes, ranks_), 64 * sizeof(double))) {}

void Launcher::reserve_scratch() {
  if (!scratch_) scratch_ = cuda::allocate_zeroed(2 * ranks_ * slot_bytes_, context_);
}

std::byte* Launcher::scratch_half(std::size_t half) const {
  return static_cast<std::byte*>(scratch_.get()) + (half * ranks_ * slot_bytes_);
}

void Launcher::launch(const Operation& operation, const Wait& wait) {
  if (operation.timing) stamp(operation.timing->started, stream_);
  switch (operation.kind) {
    case Kind::local: cuda::copy_segments(operation.loads, operation.dtype, stream_); break;
    case Kind::barrier:
    case Kind::allreduce: allreduce(operation, wait); break;
    case Kind::reduce_scatter: reduce_scatter(operation, wait); break;
    default: communicator_.launch(wait, [&](ncclComm_t handle) { move_data(handle, operation); });
  }
  cuda::copy_segments(operation.stores, operation.dtype, stream_);
  if (operation.timing) stamp(operation.timing->done, stream_);
}

// ncclAvg multiplies each term by 1/n rounded to the terms' own type, which for 16 bits is a bias of up to 0.4%.
bool Launcher::nccl_can_average(DType dtype, const Arithmetic& arithmetic) const {
  const bool unbiased = wide_type(dtype) == dtype || std::has_single_bit(ranks_);
  // On one rank, some releases of NCCL skip the last elements of an average.
  return arithmetic.op == ReduceOp::mean && arithmetic.scale == 1 && ranks_ > 1 && unbiased && !switch_may_sum_;
}

void Launcher::allreduce(const Operation& operation, const Wait& wait) {
  const Arithmetic& arithmetic = operation.arithmetic;
  const bool sums_floats = is_floating(operation.dtype) && arithmetic.adds();
  if (sums_floats && arithmetic.deterministic) {
    cuda::copy_segments(operation.loads, operation.dtype, stream_);
    allreduce_in_rank_order(operation, wait);
    return;
  }

  const bool scale_first = sums_floats && (operation.loads_everything || operation.weights != nullptr ||
                                           !nccl_can_average(operation.dtype, arithmetic));
  if (scale_first) {
    load_scaled(operation);
  } else {
    cuda::copy_segments(operation.loads, operation.dtype, stream_);
  }
  communicator_.launch(wait, [&](ncclComm_t handle) {
    for (const Buffer& buffer : operation.outputs) {
      if (buffer.count == 0) continue;
      check(ncclAllReduce(buffer.data, buffer.data, buffer.count, nccl_type(buffer.dtype),
                          scale_first ? ncclSum : nccl_op(arithmetic.op), handle, cuda::native(stream_)),
            "ncclAllReduce");
    }
  });
}

kernels::Transform Launcher::scaling(const Operation& operation) const {
  const Arithmetic& arithmetic = operation.arithmetic;
  const bool mean = arithmetic.op == ReduceOp::mean;
  const bool weighted = operation.weights != nullptr;
  kernels::Transform transform{.scale = arithmetic.scale / (weighted ? 1 : arithmetic.divisor(context_.size))};
  if (weighted) {
    transform.weight = operation.weights + context_.rank;
    transform.total = mean ? operation.weights + ranks_ : nullptr;
  }
  if (operation.dtype == DType::f16 && mean && std::abs(arithmetic.scale) <= 1) {
    // A share is known only on the device, so its limit leaves room for being rounded up.
    transform.limit = weighted ? kLargestF16 * (1 - 0x1p-10) : largest_f16_term(ranks_);
  }
  return transform;
}

void Launcher::load_scaled(const Operation& operation) {
  const kernels::Transform transform = scaling(operation);
  if (operation.loads_everything) {
    cuda::copy_segments(operation.loads, operation.dtype, stream_, transform);
    return;
  }
  cuda::copy_segments(operation.loads, operation.dtype, stream_);
  if (transform.scale == 1 && transform.weight == nullptr) return;
  segments_.clear();
  for (const Buffer& buffer : operation.outputs) segments_.push_back({buffer.data, buffer.data, buffer.count});
  cuda::copy_segments(segments_, operation.dtype, stream_, transform);
}

// NCCL's own order of addition depends on where an element lies in the message. Here each rank sums one slice of a
// round itself, and the slices are gathered.
void Launcher::allreduce_in_rank_order(const Operation& operation, const Wait& wait) {
  reserve_scratch();
  const DType dtype = operation.dtype;
  const std::size_t width = size_of(dtype);
  const std::size_t total = total_count(operation.outputs);
  const std::size_t per_round = ranks_ * (slot_bytes_ / width);
  std::byte* packed = scratch_half(0);
  Concatenation data(operation.outputs);

  for (std::size_t begin = 0; begin < total; begin += per_round) {
    const std::size_t count = std::min(per_round, total - begin);
    // The last slices may run past `count`. What is summed there is never read.
    const std::size_t slice = Slice::stride(count, ranks_);
    std::byte* own = packed + (static_cast<std::size_t>(context_.rank) * slice * width);

    segments_.clear();
    data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
      segments_.push_back({piece.data, packed + (offset * width), piece.count});
    });
    cuda::copy_segments(segments_, dtype, stream_);
    sum_in_rank_order({packed, slice, dtype}, slice, own, operation, wait);
    communicator_.launch(wait, [&](ncclComm_t handle) {
      check(ncclAllGather(own, packed, slice, nccl_type(dtype), handle, cuda::native(stream_)), "ncclAllGather");
    });
    for (Segment& segment : segments_) segment = {segment.to, const_cast<void*>(segment.from), segment.count};
    cuda::copy_segments(segments_, dtype, stream_);
  }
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
                              nccl_op(arithmetic.op), handle, cuda::native(stream_)),
            "ncclReduceScatter");
    }
  });
  for (std::size_t i = 0; i < operation.outputs.size(); ++i) {
    const Buffer& output = operation.outputs[i];
    if (!summed_here(output.dtype)) continue;
    reserve_scratch();
    const std::size_t width = size_of(output.dtype);
    for (std::size_t begin = 0; begin < output.count; begin += slot_bytes_ / width) {
      const Buffer terms{bytes_of(operation.inputs[i]) + (begin * width),
                         std::min(slot_bytes_ / width, output.count - begin), output.dtype};
      sum_in_rank_order(terms, output.count, bytes_of(output) + (begin * width), operation, wait);
    }
  }
}

void Launcher::sum_in_rank_order(const Buffer& terms, std::size_t stride, void* result, const Operation& operation,
                                 const Wait& wait) {
  const Arithmetic& arithmetic = operation.arithmetic;
  const bool weighted_mean = operation.weights != nullptr && arithmetic.op == ReduceOp::mean;
  std::byte* received = scratch_half(1);
  communicator_.launch(wait, [&](ncclComm_t handle) { exchange(handle, terms, stride, received); });
  const kernels::OrderedSum sum{.terms = received,
                                .term_count = ranks_,
                                .stride = terms.count,
                                .result = result,
                                .count = terms.count,
                                .divisor = arithmetic.divisor(context_.size),
                                .scale = arithmetic.scale,
                                .weights = operation.weights,
                                .total = weighted_mean ? operation.weights + ranks_ : nullptr};
  cuda::check(kernels::sum_in_order(sum, cuda::kernel_type(terms.dtype), cuda::native(stream_)), "the sum kernel");
}

void Launcher::exchange(ncclComm_t handle, const Buffer& first_sent, std::size_t stride, void* received) const {
  const ncclDataType_t type = nccl_type(first_sent.dtype);
  const std::size_t count = first_sent.count;
  for (int peer = 0; peer < context_.size; ++peer) {
    const std::size_t step_bytes = static_cast<std::size_t>(peer) * size_of(first_sent.dtype);
    check(ncclSend(bytes_of(first_sent) + (stride * step_bytes), count, type, peer, handle, cuda::native(stream_)),
          "ncclSend");
    check(ncclRecv(static_cast<std::byte*>(received) + (count * step_bytes), count, type, peer, handle,
                   cuda::native(stream_)),
          "ncclRecv");
  }
}

void Launcher::move_data(ncclComm_t handle, const Operation& operation) const {
  cudaStream_t stream = cuda::native(stream_);
  const auto& buffers = operation.inputs.empty() ? operation.outputs : operation.inputs;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    const ncclDataType_t type = nccl_type(buffer.dtype);
    if (buffer.count == 0) continue;
    if (operation.kind == Kind::broadcast) {
      check(ncclBroadcast(buffer.data, buffer.data, buffer.count, type, operation.peer, handle, stream),
            "ncclBroadcast");
    } else if (operation.kind == Kind::allgather) {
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
