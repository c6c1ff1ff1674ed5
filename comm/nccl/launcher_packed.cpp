// The operations that go through scratch memory: to change type, to sum in rank order, to put shards in the order of
// their owners, or to send many small buffers as one.
#include "comm/nccl/launcher.hpp"

namespace gradsync::detail::nccl {

std::byte* Launcher::scratch_half(std::size_t half) {
  if (!scratch_) scratch_ = cuda::allocate_zeroed(2 * ranks_ * slot_bytes_, context_);
  return static_cast<std::byte*>(scratch_.get()) + (half * ranks_ * slot_bytes_);
}

void Launcher::note_packing(Concatenation& data, std::size_t begin, std::size_t count, const Buffer& packed) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    segments_.push_back({piece.data, part_of(packed, offset, piece.count).data, piece.count});
  });
}

void Launcher::note_unpacking(const Buffer& packed, Concatenation& data, std::size_t begin, std::size_t count) {
  data.for_each(begin, count, [&](const Buffer& piece, std::size_t offset) {
    segments_.push_back({part_of(packed, offset, piece.count).data, piece.data, piece.count});
  });
}

void Launcher::copy_noted(DType from, DType to, const kernels::Transform& transform) {
  kernels_.copy(segments_, from, to, transform);
  segments_.clear();
}

// Where the loads and stores are a whole copy, packing and unpacking take their place.
void Launcher::find_endpoints(const Operation& operation) {
  if (operation.loads_everything) {
    sources_.clear();
    targets_.clear();
    for (const Segment& load : operation.loads) {
      sources_.push_back({const_cast<void*>(load.from), load.count, operation.dtype});
      targets_.push_back({load.to, load.count, operation.dtype});
    }
  } else {
    kernels_.copy(operation.loads, operation.dtype);
    sources_ = targets_ = operation.outputs;
  }
  for (std::size_t i = 0; i < targets_.size(); ++i) {
    if (operation.kind == Kind::reduce_shards) targets_[i] = Slice::of(targets_[i], ranks_, self_);
    if (operation.loads_everything && operation.stores[i].count > 0) targets_[i].data = operation.stores[i].to;
  }
}

// A round has a slice for each rank. What pads the slices is reduced too, but never read.
void Launcher::reduce_packed(const Operation& operation, const Wait& wait) {
  const DType dtype = operation.dtype;
  const bool in_order = operation.arithmetic.deterministic;
  // A sum in rank order is formed in f32 anyway.
  const DType wire = in_order && dtype != DType::f32 ? dtype : operation.arithmetic.wire.value_or(dtype);
  const kernels::Transform transform = in_order ? kernels::Transform() : scaling(operation, wire);
  const std::size_t most = (in_order ? 1 : 2) * slot_bytes_ / size_of(wire);
  find_endpoints(operation);
  Concatenation targets(targets_);

  if (operation.kind == Kind::reduce_shards) {
    shards_.assign(sources_, ranks_);
    for (std::size_t begin = 0; begin < shards_.longest(); begin += most) {
      const Buffer round{scratch_half(0), ranks_ * Slice::stride(shards_.count(0, begin, most), 1), wire};
      for (std::size_t owner = 0; owner < ranks_; ++owner) {
        note_packing(shards_.of(owner), begin, shards_.count(owner, begin, most), Slice::of(round, ranks_, owner));
      }
      copy_noted(dtype, wire, transform);
      reduce_round(round, operation, wait);
      note_unpacking(Slice::of(round, ranks_, self_), targets, begin, shards_.count(self_, begin, most));
      copy_noted(wire, dtype);
    }
  } else {
    Concatenation sources(sources_);
    const std::size_t total = total_count(sources_);
    for (std::size_t begin = 0; begin < total; begin += ranks_ * most) {
      const std::size_t count = std::min(ranks_ * most, total - begin);
      const Buffer round{scratch_half(0), ranks_ * Slice::stride(count, ranks_), wire};
      note_packing(sources, begin, count, round);
      copy_noted(dtype, wire, transform);
      reduce_round(round, operation, wait);
      note_unpacking(round, targets, begin, count);
      copy_noted(wire, dtype);
    }
  }
  if (!operation.loads_everything) kernels_.copy(operation.stores, dtype);
}

// NCCL's own order of addition depends on where an element lies in the message. So for the reference bits each rank
// sums one slice itself.
void Launcher::reduce_round(const Buffer& round, const Operation& operation, const Wait& wait) {
  const Buffer own = Slice::of(round, ranks_, self_);
  const bool in_order = operation.arithmetic.deterministic;
  const bool sharded = operation.kind == Kind::reduce_shards;
  if (in_order) sum_in_rank_order(part_of(round, 0, own.count), own.count, own.data, operation, wait);
  if (in_order && sharded) return;
  communicator_.launch(wait, [&](ncclComm_t handle) {
    const ncclDataType_t type = nccl_type(round.dtype);
    if (in_order) {
      check(ncclAllGather(own.data, round.data, own.count, type, handle, stream_.get()), "ncclAllGather");
    } else if (sharded) {
      check(ncclReduceScatter(round.data, own.data, own.count, type, ncclSum, handle, stream_.get()),
            "ncclReduceScatter");
    } else {
      check(ncclAllReduce(round.data, round.data, round.count, type, ncclSum, handle, stream_.get()), "ncclAllReduce");
    }
  });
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
  cuda::check(kernels::sum_in_order(sum, cuda::kernel_type(terms.dtype), kernels_.queue()), "the sum kernel");
}

void Launcher::gather_shards(const Operation& operation, const Wait& wait) {
  const DType dtype = operation.dtype;
  const auto gather = [&](std::span<const Buffer> buffers) {
    if (buffers.empty()) return;
    communicator_.launch(wait, [&](ncclComm_t handle) {
      for (const Buffer& whole : buffers) {
        const Buffer own = Slice::of(whole, ranks_, self_);
        check(ncclAllGather(own.data, whole.data, own.count, nccl_type(dtype), handle, stream_.get()), "ncclAllGather");
      }
    });
  };
  sources_.clear();
  targets_.clear();
  for (const Buffer& buffer : operation.outputs) {
    const bool even = buffer.count == ranks_ * Slice::stride(buffer.count, ranks_);
    (even && size_bytes(buffer) >= unpacked_bytes_ ? targets_ : sources_).push_back(buffer);
  }
  gather(targets_);

  shards_.assign(sources_, ranks_);
  const std::size_t most = 2 * slot_bytes_ / size_of(dtype);
  for (std::size_t begin = 0; begin < shards_.longest(); begin += most) {
    const Buffer round{scratch_half(0), ranks_ * Slice::stride(shards_.count(0, begin, most), 1), dtype};
    note_packing(shards_.of(self_), begin, shards_.count(self_, begin, most), Slice::of(round, ranks_, self_));
    copy_noted(dtype, dtype);
    gather({&round, 1});
    for (std::size_t owner = 0; owner < ranks_; ++owner) {
      if (owner == self_) continue;
      note_unpacking(Slice::of(round, ranks_, owner), shards_.of(owner), begin, shards_.count(owner, begin, most));
    }
    copy_noted(dtype, dtype);
  }
}

void Launcher::broadcast(const Operation& operation, const Wait& wait) {
  if (ranks_ == 1) return;
  const auto send = [&](std::span<const Buffer> buffers) {
    if (buffers.empty()) return;
    communicator_.launch(wait, [&](ncclComm_t handle) {
      for (const Buffer& buffer : buffers) {
        check(ncclBroadcast(buffer.data, buffer.data, buffer.count, ncclUint8, operation.peer, handle, stream_.get()),
              "ncclBroadcast");
      }
    });
  };
  sources_.clear();
  targets_.clear();
  for (const Buffer& buffer : operation.outputs) {
    if (buffer.count > 0) (size_bytes(buffer) >= unpacked_bytes_ ? targets_ : sources_).push_back(as_bytes(buffer));
  }
  if (sources_.size() == 1) {
    targets_.push_back(sources_[0]);
    sources_.clear();
  }
  send(targets_);

  const bool is_root = operation.peer == context_.rank;
  const std::size_t total = total_count(sources_);
  const std::size_t most = 2 * ranks_ * slot_bytes_;
  Concatenation small(sources_);
  for (std::size_t begin = 0; begin < total; begin += most) {
    const Buffer round{scratch_half(0), std::min(most, total - begin), DType::u8};
    if (is_root) note_packing(small, begin, round.count, round);
    copy_noted(DType::u8, DType::u8);
    send({&round, 1});
    if (!is_root) note_unpacking(round, small, begin, round.count);
    copy_noted(DType::u8, DType::u8);
  }
}

}  // namespace gradsync::detail::nccl
