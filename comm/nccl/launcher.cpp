#include "comm/nccl/launcher.hpp"

namespace gradsync::detail::nccl {

Launcher::Launcher(const Context& context, const std::shared_ptr<Communicator>& communicator,
                   std::shared_ptr<void> signals, const Tuning& tuning, bool captured)
    : stream_(context, communicator, captured),
      pipeline_(stream_, tuning, communicator->settings().max_kernel_blocks, captured),
      packer_(stream_, pipeline_, tuning),
      reductions_(stream_, pipeline_, packer_, tuning),
      checks_(stream_, std::move(signals)),
      unpacked_bytes_(tuning.unpacked_bytes) {}

void Launcher::forget_tables() {
  stream_.kernels().forget_tables();
  pipeline_.forget_tables();
}

void Launcher::wait_stream(Stream stream) {
  event_.record(stream);
  event_.make_stream_wait(stream_.view());
  pipeline_.wait_stream(event_);
}

std::size_t Launcher::launch(const Operation& operation, const Options& options, const Wait& wait) {
  stream_.begin_operation({.wait = &wait, .may_block = options.may_block});
  dispatch(operation, options, wait.label());
  return stream_.queue_entries();
}

void Launcher::warm_up(std::span<const Operation* const> operations, bool avoid_avg, const Wait& wait) {
  stream_.begin_operation({.wait = &wait, .dry_run = true});
  pipeline_.without_pending([&] {
    for (const Operation* operation : operations) dispatch(*operation, {avoid_avg}, wait.label());
  });
}

void Launcher::dispatch(const Operation& operation, const Options& options, const Label& label) {
  options_ = options;
  label_ = label;
  // Draining may launch allgathers, so only a collective, which all ranks issue at this point, may drain the pipeline.
  const auto* exchange = std::get_if<op::Exchange>(&operation.body);
  const bool collective = exchange != nullptr
                              ? is_collective(exchange->signature.kind)
                              : !operation.is<op::Compute>() && !operation.is<op::Send>() && !operation.is<op::Recv>();
  const bool drains = collective && !operation.until_token;
  if (drains) pipeline_.drain();
  if (collective && options.compared != nullptr) checks_.compare(*options.compared, label);
  std::visit([this](const auto& body) { run(body); }, operation.body);
  if (drains) pipeline_.drain();
  const op::Reduction* reduction = operation.reduction();
  if (reduction != nullptr && !reduction->copies.loads_everything)
    stream_.copy(reduction->copies.stores, reduction->dtype);
  if (collective && options.confirmed) checks_.confirm(label);
}

void Launcher::run(const op::Compute& compute) {
  stream_.copy(compute.copies.loads, compute.dtype);
  if (compute.run && !stream_.dry_run()) compute.run(stream_.kernels());
  stream_.copy(compute.copies.stores, compute.dtype);
}

void Launcher::run(const op::AllgatherShards& gather) {
  const bool whole = gather.partition.rule == Partition::Rule::whole;
  packed_.clear();
  packed_partition_.start_selection(gather.partition);
  for (std::size_t i = 0; i < gather.buffers.size(); ++i) {
    const Buffer& buffer = gather.buffers[i];
    const ncclDataType_t type = nccl_type(buffer.dtype);
    if (size_bytes(buffer) < unpacked_bytes_ || !(whole || has_equal_shards(buffer, stream_.ranks()))) {
      packed_.push_back(buffer);
      packed_partition_.select(gather.partition, i);
    } else if (whole) {
      stream_.add({Call::Function::broadcast, buffer.data, buffer.data, buffer.count, type, ncclSum,
                   gather.partition.owners[i]});
    } else {
      const Buffer own = Slice::of(buffer, stream_.ranks(), stream_.self());
      stream_.add({Call::Function::all_gather, own.data, buffer.data, own.count, type});
    }
  }
  if (total_count(packed_) == 0) return stream_.launch();
  pipeline_.begin_operation({}, gather.dtype);
  shards_.assign(packed_, packed_partition_, stream_.ranks());
  packer_.all_gather(shards_, gather.dtype, whole ? Packer::Sending::by_owner : Packer::Sending::padded);
}

void Launcher::run(const op::Allgather& gather) {
  for (std::size_t i = 0; i < gather.inputs.size(); ++i) {
    const Buffer& input = gather.inputs[i];
    stream_.add({Call::Function::all_gather, input.data, gather.outputs[i].data, input.count, nccl_type(input.dtype)});
  }
  stream_.launch();
}

void Launcher::run(const op::Alltoall& exchange) {
  for (std::size_t i = 0; i < exchange.inputs.size(); ++i) {
    const Buffer block = Partition::blocks().part(i, exchange.inputs[i], stream_.ranks(), 0);
    stream_.add_all_to_all(block, block.count, exchange.outputs[i].data);
  }
  stream_.launch();
}

void Launcher::run(const op::Broadcast& broadcast) {
  if (stream_.ranks() == 1) return;
  const auto is_small = [&](const Buffer& buffer) { return buffer.count > 0 && size_bytes(buffer) < unpacked_bytes_; };
  const bool packs = std::ranges::count_if(broadcast.buffers, is_small) > 1;
  packed_.clear();
  for (const Buffer& buffer : broadcast.buffers) {
    if (packs && is_small(buffer)) {
      packed_.push_back(as_bytes(buffer));
    } else {
      stream_.add({Call::Function::broadcast, buffer.data, buffer.data, size_bytes(buffer), ncclUint8, ncclSum,
                   broadcast.root});
    }
  }
  if (!packs) return stream_.launch();
  pipeline_.begin_operation({}, DType::u8);
  packer_.broadcast(packed_, broadcast.root);
}

std::span<const PeerBuffer> Launcher::with_peer(std::span<const Buffer> buffers, int peer) {
  messages_.clear();
  for (const Buffer& buffer : buffers) messages_.push_back({buffer, peer});
  return messages_;
}

void Launcher::launch_messages(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> recvs) {
  for (const auto& [function, messages] : {std::pair{Call::Function::send, sends}, {Call::Function::recv, recvs}}) {
    for (const auto& [buffer, peer] : messages) {
      stream_.add({function, buffer.data, buffer.data, buffer.count, nccl_type(buffer.dtype), ncclSum, peer});
    }
  }
  stream_.launch();
}

// The comparison after the messages confirms that they are complete, because a peer that has aborted does not send it.
void Launcher::run_messages(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> recvs) {
  if (options_.compared != nullptr) checks_.compare_messages(sends, recvs, label_);
  launch_messages(sends, recvs);
  if (options_.confirmed) checks_.compare_messages(sends, recvs, label_);
}

void Launcher::run(const op::Exchange& exchange) {
  if (!is_collective(exchange.signature.kind)) return run_messages(exchange.sends, exchange.recvs);
  if (options_.compared != nullptr && exchange.signature.counts_unknown)
    checks_.compare_messages(exchange.sends, exchange.recvs, label_);
  if (exchange.own.count > 0) stream_.copy({&exchange.own, 1}, DType::u8);
  launch_messages(exchange.sends, exchange.recvs);
}

void Launcher::run(const op::Norm& norm) {
  const Buffer subtotals = stream_.kernels().sum_squares(norm.inputs);
  subtotals_.buffers.assign(1, subtotals);
  subtotals_.arithmetic.deterministic = norm.deterministic;
  if (stream_.ranks() > 1) run(subtotals_);
  pipeline_.drain();
  cuda::check(kernels::take_root(static_cast<const double*>(subtotals.data), norm.result, norm.host_result,
                                 cuda::native(stream())),
              "the norm kernel");
}

}  // namespace gradsync::detail::nccl
