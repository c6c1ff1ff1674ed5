#include "comm/nccl/packer.hpp"

namespace gradsync::detail::nccl {

using Function = Call::Function;

Packer::Chunking Packer::chunking(std::size_t total, std::size_t element_bytes, bool small_scratch,
                                  std::size_t parts) const {
  using Scratch = Pipeline::Scratch;
  const std::size_t unit = stream_.ranks() * 64;
  const std::size_t needed_bytes = round_up(total, unit) * element_bytes;
  const Scratch scratch =
      small_scratch || needed_bytes <= pipeline_.size_bytes(Scratch::small) ? Scratch::small : Scratch::large;
  const std::size_t room_bytes = pipeline_.size_bytes(scratch);
  return {scratch, room_bytes / (needed_bytes <= room_bytes ? 1 : parts) / element_bytes / unit * unit};
}

void Packer::add_packing(Concatenation& data, std::size_t begin, std::size_t count, const Buffer& packed) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    round_->packing.push_back({piece.data, part_of(packed, offset, piece.count).data, piece.count});
  });
}

void Packer::add_unpacking(const Buffer& packed, Concatenation& data, std::size_t begin, std::size_t count) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    round_->unpacking.push_back({part_of(packed, offset, piece.count).data, piece.data, piece.count});
  });
}

Buffer Packer::begin_sliced_round(Pipeline::Scratch scratch, std::size_t slice_count, const Reduction& reduction) {
  const std::size_t count = stream_.ranks() * slice_count;
  const std::size_t copies = reduction.in_rank_order != nullptr ? 2 : 1;
  round_ = &pipeline_.begin_round(scratch, copies * count, reduction.wire, reduction.dtype);
  return part_of(round_->memory, 0, count);
}

void Packer::pack(const Reduction& reduction, bool first_round) {
  const auto scaled = reduction.scaled_in_place;
  if (first_round) round_->packing.insert(round_->packing.end(), scaled.begin(), scaled.end());
  pipeline_.pack(reduction.transform);
}

void Packer::add_all_gather(const Buffer& slices) {
  const Buffer own = Slice::of(slices, stream_.ranks(), stream_.self());
  stream_.add({Function::all_gather, own.data, slices.data, own.count, nccl_type(slices.dtype)});
}

// NCCL's own order of addition depends on where an element lies in the message. So for the reference bits each rank
// receives all terms of one slice, and sums them itself.
void Packer::reduce_slices(const Buffer& slices, const Reduction& reduction) {
  const Buffer own = Slice::of(slices, stream_.ranks(), stream_.self());
  if (reduction.in_rank_order == nullptr) {
    stream_.add({Function::reduce_scatter, slices.data, own.data, own.count, nccl_type(own.dtype), reduction.op});
    return stream_.launch();
  }
  stream_.add_all_to_all(part_of(slices, 0, own.count), own.count, part_of(round_->memory, slices.count, 0).data);
  stream_.launch();
  sum_in_order(own, own.count, *reduction.in_rank_order);
}

template <class CountOf>
void Packer::reduce_by_owner(const Buffer& slices, CountOf count_of, const Reduction& reduction) {
  const std::size_t stride = slices.count / stream_.ranks();
  const std::size_t own_count = count_of(stream_.self());
  const ncclDataType_t type = nccl_type(slices.dtype);
  for (std::size_t owner = 0; owner < stream_.ranks(); ++owner) {
    const Buffer slice = part_of(slices, owner * stride, count_of(owner));
    const auto peer = static_cast<int>(owner);
    if (reduction.in_rank_order == nullptr) {
      stream_.add({Function::reduce, slice.data, slice.data, slice.count, type, reduction.op, peer});
    } else {
      void* received = part_of(round_->memory, slices.count + (owner * stride), 0).data;
      stream_.add({Function::send, slice.data, nullptr, slice.count, type, ncclSum, peer});
      stream_.add({Function::recv, nullptr, received, own_count, type, ncclSum, peer});
    }
  }
  stream_.launch();
  if (reduction.in_rank_order == nullptr) return;
  sum_in_order(part_of(slices, stream_.self() * stride, own_count), stride, *reduction.in_rank_order);
}

void Packer::sum_in_order(const Buffer& result, std::size_t stride, const op::Reduction& reduction) {
  if (stream_.dry_run()) return;
  const std::size_t ranks = stream_.ranks();
  const Arithmetic& arithmetic = reduction.arithmetic;
  const double* weights = reduction.weights;
  const kernels::OrderedSum sum{
      .terms = part_of(round_->memory, ranks * stride, 0).data,
      .term_count = ranks,
      .stride = stride,
      .result = result.data,
      .count = result.count,
      .divisor = arithmetic.divisor(stream_.context().size),
      .scale = arithmetic.scale,
      .weights = weights,
      .total = weights != nullptr && arithmetic.op == ReduceOp::mean ? weights + ranks : nullptr};
  cuda::check(kernels::sum_in_order(sum, cuda::kernel_type(result.dtype), stream_.kernels().queue()), "the sum kernel");
}

// The padding at the end of a round's slices may be reduced too, but is never unpacked.
void Packer::allreduce(std::span<const Buffer> sources, std::span<const Buffer> targets, const Reduction& reduction) {
  if (size_of(reduction.wire) > size_of(reduction.dtype)) return allreduce_widened(sources, targets, reduction);
  const bool in_order = reduction.in_rank_order != nullptr;
  const std::size_t total = total_count(sources);
  const auto [scratch, most] = chunking(total, size_of(reduction.wire) * (in_order ? 2 : 1), reduction.small_scratch);
  Concatenation from(sources);
  Concatenation to(targets);
  for (std::size_t begin = 0; begin < total; begin += most) {
    const std::size_t count = std::min(most, total - begin);
    const Buffer slices = begin_sliced_round(scratch, Slice::stride(count, stream_.ranks()), reduction);
    add_packing(from, begin, count, slices);
    add_unpacking(slices, to, begin, count);
    pack(reduction, begin == 0);
    if (in_order) {
      reduce_slices(slices, reduction);
      add_all_gather(slices);
    } else {
      stream_.add({Function::all_reduce, slices.data, slices.data, count, nccl_type(slices.dtype), reduction.op});
    }
    stream_.launch();
    pipeline_.end_round();
  }
}

// 16-bit data is summed in f32 without sending all of it in f32. A large buffer is widened and reduce-scattered; each
// rank rounds its slice into the target, where the ranks then gather each other's. That is 1.5 times the traffic of a
// 16-bit allreduce. Small buffers, and the ends of large ones that do not divide evenly, share one allreduce in f32. A
// round may use all the scratch memory, because each one costs three kernels and a default bucket needs that much.
void Packer::allreduce_widened(std::span<const Buffer> sources, std::span<const Buffer> targets,
                               const Reduction& reduction) {
  const std::size_t unit = stream_.ranks() * 64;
  const auto [scratch, most] = chunking(total_count(sources), size_of(reduction.wire), false, 1);
  std::size_t filled = 0;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    for (std::size_t begin = 0; begin < sources[i].count;) {
      std::size_t count = std::min(sources[i].count - begin, most - filled);
      const bool scattered = count * size_of(reduction.dtype) >= unpacked_bytes_ && count >= unit;
      if (scattered) count -= count % unit;
      (scattered ? scattered_ : small_)
          .push_back({part_of(sources[i], begin, count), part_of(targets[i], begin, count)});
      begin += count;
      filled += count;
      if (filled == most) send_widened_round(scratch, std::exchange(filled, 0), reduction);
    }
  }
  if (filled > 0) send_widened_round(scratch, filled, reduction);
}

void Packer::send_widened_round(Pipeline::Scratch scratch, std::size_t count, const Reduction& reduction) {
  round_ = &pipeline_.begin_round(scratch, count, reduction.wire, reduction.dtype);
  const ncclDataType_t wide = nccl_type(reduction.wire);
  std::size_t offset = 0;
  const auto place = [&](const Piece& piece) {
    const Buffer packed = part_of(round_->memory, offset, piece.source.count);
    offset += packed.count;
    round_->packing.push_back({piece.source.data, packed.data, packed.count});
    return packed;
  };
  for (const Piece& piece : scattered_) {
    const Buffer packed = place(piece);
    const Buffer sum = Slice::of(packed, stream_.ranks(), stream_.self());
    const Buffer own = Slice::of(piece.target, stream_.ranks(), stream_.self());
    stream_.add({Function::reduce_scatter, packed.data, sum.data, sum.count, wide, reduction.op});
    round_->unpacking.push_back({sum.data, own.data, own.count});
    round_->gathers.push_back({Function::all_gather, own.data, piece.target.data, own.count, nccl_type(own.dtype)});
  }
  const Buffer shared = part_of(round_->memory, offset, count - offset);
  for (const Piece& piece : small_)
    round_->unpacking.push_back({place(piece).data, piece.target.data, piece.target.count});
  stream_.add({Function::all_reduce, shared.data, shared.data, shared.count, wide, reduction.op});
  scattered_.clear();
  small_.clear();
  pipeline_.pack(reduction.transform);
  stream_.launch();
  pipeline_.end_round();
}

void Packer::reduce_scatter(Shards& sources, std::span<const Buffer> targets, const Reduction& reduction,
                            Sending sending) {
  const std::size_t ranks = stream_.ranks();
  const std::size_t self = stream_.self();
  const std::size_t copies = reduction.in_rank_order != nullptr ? 2 : 1;
  const auto [scratch, round_count] = chunking(ranks * sources.longest(), copies * size_of(reduction.wire), false);
  const std::size_t most = round_count / ranks;
  Concatenation to(targets);
  for (std::size_t begin = 0; begin < sources.longest(); begin += most) {
    const Buffer slices =
        begin_sliced_round(scratch, Slice::stride(std::min(most, sources.longest() - begin), 1), reduction);
    for (std::size_t owner = 0; owner < ranks; ++owner) {
      add_packing(sources.of(owner), begin, sources.count(owner, begin, most), Slice::of(slices, ranks, owner));
    }
    add_unpacking(Slice::of(slices, ranks, self), to, begin, sources.count(self, begin, most));
    pack(reduction, begin == 0);
    const auto count_of = [&](std::size_t owner) { return sources.count(owner, begin, most); };
    sending == Sending::padded ? reduce_slices(slices, reduction) : reduce_by_owner(slices, count_of, reduction);
    pipeline_.end_round();
  }
}

void Packer::all_gather(Shards& shards, DType dtype, Sending sending) {
  const std::size_t ranks = stream_.ranks();
  const auto [scratch, round_count] = chunking(ranks * shards.longest(), size_of(dtype), false);
  const std::size_t most = round_count / ranks;
  for (std::size_t begin = 0; begin < shards.longest(); begin += most) {
    const Buffer slices =
        begin_sliced_round(scratch, Slice::stride(std::min(most, shards.longest() - begin), 1), {dtype, dtype});
    for (std::size_t owner = 0; owner < ranks; ++owner) {
      const Buffer slice = Slice::of(slices, ranks, owner);
      const std::size_t count = shards.count(owner, begin, most);
      if (sending == Sending::by_owner) {
        stream_.add(
            {Function::broadcast, slice.data, slice.data, count, nccl_type(dtype), ncclSum, static_cast<int>(owner)});
      }
      owner == stream_.self() ? add_packing(shards.of(owner), begin, count, slice)
                              : add_unpacking(slice, shards.of(owner), begin, count);
    }
    pipeline_.pack();
    if (sending == Sending::padded) add_all_gather(slices);
    stream_.launch();
    pipeline_.end_round();
  }
}

void Packer::broadcast(std::span<const Buffer> bytes, int root) {
  const std::size_t total = total_count(bytes);
  const auto [scratch, most] = chunking(total, 1, true);
  Concatenation data(bytes);
  for (std::size_t begin = 0; begin < total; begin += most) {
    const std::size_t count = std::min(most, total - begin);
    round_ = &pipeline_.begin_round(scratch, count, DType::u8, DType::u8);
    const Buffer& packed = round_->memory;
    root == stream_.context().rank ? add_packing(data, begin, count, packed)
                                   : add_unpacking(packed, data, begin, count);
    pipeline_.pack();
    stream_.add(
        {.function = Function::broadcast, .from = packed.data, .to = packed.data, .count = count, .peer = root});
    stream_.launch();
    pipeline_.end_round();
  }
}

}  // namespace gradsync::detail::nccl
