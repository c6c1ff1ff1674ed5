// The public `ProcessGroup` and its handles check arguments once for all backends, and turn calls into operations.
#include <gradsync/process_group.hpp>

#include <unistd.h>

#include <cmath>

#include "comm/base/reject.hpp"
#include "comm/device/current_stream.hpp"
#include "comm/group/exchanges.hpp"
#include "comm/group/replica_check.hpp"
#include "comm/group/submit.hpp"

namespace gradsync {
namespace {

using detail::Buffers;
using detail::checked_operation;
using detail::Context;
using detail::forbid_capture;
using detail::Operation;
using detail::reject;
using detail::submit_after;
using detail::to_vector;
namespace op = detail::op;

void check_rank(const char* call, int rank, const Context& context) {
  if (rank < 0 || rank >= context.size) reject("{}: there is no rank {} in a group of {}", call, rank, context.size);
}

void check_peer(const char* call, int peer, const Context& context) {
  check_rank(call, peer, context);
  if (peer == context.rank) reject("{}: rank {} is this rank", call, peer);
}

bool overlap(const Buffer& a, const Buffer& b) {
  const auto start = [](const Buffer& buffer) { return reinterpret_cast<std::uintptr_t>(buffer.data); };
  return a.count > 0 && b.count > 0 && start(a) < start(b) + detail::size_bytes(b) &&
         start(b) < start(a) + detail::size_bytes(a);
}

/// Which side of an operation has a block for every rank.
enum class Blocks : std::uint8_t { in_inputs, in_outputs, in_both };

/// Rejects an input and its output if their types or counts do not fit, or if they overlap other than in place.
void check_pairs(const char* call, Buffers inputs, Buffers outputs, Blocks blocks, const Context& context) {
  if (inputs.size() != outputs.size()) reject("{}: {} inputs but {} outputs", call, inputs.size(), outputs.size());
  const auto ranks = static_cast<std::size_t>(context.size);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Buffer& input = inputs[i];
    const Buffer& output = outputs[i];
    if (input.dtype != output.dtype) {
      reject("{}: input {} is {} but its output is {}", call, i, name_of(input.dtype), name_of(output.dtype));
    }
    const bool gathers = blocks == Blocks::in_outputs;
    const Buffer& whole = gathers ? output : input;
    const Buffer& other = gathers ? input : output;
    const bool exchanges = blocks == Blocks::in_both;
    if (whole.count % ranks != 0 || other.count != (exchanges ? whole.count : whole.count / ranks)) {
      reject("{}: input {} has {} elements and its output {}, which does not fit {} ranks", call, i, input.count,
             output.count, ranks);
    }
    const bool own_block =
        !exchanges &&
        other.data == detail::part_of(whole, static_cast<std::size_t>(context.rank) * other.count, 0).data;
    if (overlap(whole, other) && !own_block) reject("{}: input {} overlaps its output", call, i);
  }
}

/// Rejects a list unless it has a buffer for each rank, of the type of `own`, and this rank's is as long as `own`.
void check_one_for_each_rank(const char* call, const char* name, Buffers list, const Buffer& own,
                             const Context& context) {
  if (std::ssize(list) != context.size)
    reject("{}: there are {} {} for {} ranks", call, list.size(), name, context.size);
  for (const Buffer& buffer : list) {
    if (buffer.dtype != own.dtype)
      reject("{}: it takes one type, not {} and {}", call, name_of(own.dtype), name_of(buffer.dtype));
  }
  if (const std::size_t count = list[static_cast<std::size_t>(context.rank)].count; count != own.count) {
    reject("{}: what rank {} passes to itself has {} elements at one end and {} at the other", call, context.rank,
           count, own.count);
  }
}

/// Checks the buffers of `exchange`, which are `read` and `written`, and submits it.
Work submit_exchange(const std::shared_ptr<detail::Backend>& backend, const op::Exchange& exchange, Buffers read,
                     Buffers written, const StreamOptions& options) {
  const char* call = exchange.signature.what;
  Operation operation = checked_operation(*backend, call, read, written);
  const auto reject_if_overlaps = [&](const Buffer& input, const Buffer& output) {
    if (overlap(input, output)) reject("{}: an input overlaps an output", call);
  };
  const auto& [from, to, own_bytes] = exchange.own;
  const Buffer own_output{to, own_bytes, DType::u8};
  for (const Buffer& input : read) {
    reject_if_overlaps(input, own_output);
    for (const PeerBuffer& message : exchange.recvs) reject_if_overlaps(input, message.buffer);
  }
  operation.body = exchange;
  return submit_after(backend, operation, options.stream);
}

detail::Arithmetic checked_arithmetic(const char* call, BufferList buffers, const ReduceOptions& options) {
  const detail::Arithmetic arithmetic{options.op, options.scale, options.deterministic};
  if (options.op > ReduceOp::max) reject("{}: {} is not a ReduceOp", call, static_cast<int>(options.op));
  if (!std::isfinite(options.scale)) reject("{}: the scale is {}", call, options.scale);
  if (options.scale != 1 && !arithmetic.adds()) reject("{}: min and max cannot be scaled", call);
  for (const Buffer& buffer : buffers) {
    if (!detail::is_floating(buffer.dtype) && (options.op == ReduceOp::mean || options.scale != 1)) {
      reject("{}: {} cannot be averaged or scaled", call, name_of(buffer.dtype));
    }
  }
  return arithmetic;
}

}  // namespace

void Work::wait(const StreamOptions& options) const {
  if (!backend_) return;
  backend_->require_own("wait");
  backend_->make_stream_wait(ticket_, detail::stream_or_current(options.stream, backend_->context().device));
}

void Work::synchronize() const {
  if (!backend_) return;
  backend_->require_own("synchronize");
  backend_->synchronize(ticket_);
}

bool Work::done() const {
  if (!backend_) return true;
  backend_->require_own("done");
  return backend_->done(ticket_);
}

Buffer Allocation::as(DType dtype) const { return {data(), size_bytes() / size_of(dtype), dtype, device_}; }

ProcessGroup::ProcessGroup(std::shared_ptr<detail::Backend> backend) : backend_(std::move(backend)) {}

int ProcessGroup::rank() const { return backend_->context().rank; }
int ProcessGroup::size() const { return backend_->context().size; }
Device ProcessGroup::device() const { return backend_->context().device; }
std::string_view ProcessGroup::backend() const { return backend_->capabilities().name; }
bool ProcessGroup::always_deterministic() const { return backend_->capabilities().always_deterministic; }

Work ProcessGroup::allreduce(BufferList buffers, const ReduceOptions& options) const {
  Operation operation = checked_operation(*backend_, "allreduce", {}, buffers);
  auto& allreduce = operation.body.emplace<op::Allreduce>();
  allreduce.arithmetic = checked_arithmetic("allreduce", buffers, options);
  // A backend allreduces one type at a time. Operations finish in order, so the last one's `Work` stands for all.
  Work work;
  for (const Buffer* first = buffers.begin(); first != buffers.end();) {
    const Buffer* last = std::find_if(first, buffers.end(), [&](const Buffer& b) { return b.dtype != first->dtype; });
    allreduce.dtype = first->dtype;
    allreduce.buffers.assign(first, last);
    work = submit_after(backend_, operation, options.stream);
    first = last;
  }
  return work;
}

Work ProcessGroup::reduce_scatter(BufferList inputs, BufferList outputs, const ReduceOptions& options) const {
  Operation operation = checked_operation(*backend_, "reduce_scatter", inputs, outputs);
  check_pairs("reduce_scatter", inputs, outputs, Blocks::in_inputs, backend_->context());
  auto& scatter = operation.body.emplace<op::ReduceScatter>();
  scatter.buffers = to_vector(inputs);
  scatter.outputs = to_vector(outputs);
  scatter.arithmetic = checked_arithmetic("reduce_scatter", outputs, options);
  return submit_after(backend_, operation, options.stream);
}

Work ProcessGroup::broadcast(BufferList buffers, int root, const StreamOptions& options) const {
  check_rank("broadcast", root, backend_->context());
  Operation operation = checked_operation(*backend_, "broadcast", {}, buffers);
  operation.body = op::Broadcast{to_vector(buffers), root};
  return submit_after(backend_, operation, options.stream);
}

Work ProcessGroup::allgather(BufferList inputs, BufferList outputs, const StreamOptions& options) const {
  Operation operation = checked_operation(*backend_, "allgather", inputs, outputs);
  check_pairs("allgather", inputs, outputs, Blocks::in_outputs, backend_->context());
  operation.body = op::Allgather{to_vector(inputs), to_vector(outputs)};
  return submit_after(backend_, operation, options.stream);
}

Work ProcessGroup::alltoall(BufferList inputs, BufferList outputs, const StreamOptions& options) const {
  Operation operation = checked_operation(*backend_, "alltoall", inputs, outputs);
  check_pairs("alltoall", inputs, outputs, Blocks::in_both, backend_->context());
  operation.body = op::Alltoall{to_vector(inputs), to_vector(outputs)};
  return submit_after(backend_, operation, options.stream);
}

Work ProcessGroup::reduce(BufferList buffers, int root, const ReduceOptions& options) const {
  check_rank("reduce", root, backend_->context());
  Operation operation = checked_operation(*backend_, "reduce", {}, buffers);
  auto& scatter = operation.body.emplace<op::ReduceScatter>();
  scatter.buffers = to_vector(buffers);
  scatter.partition = detail::Partition::whole(std::vector(scatter.buffers.size(), root));
  for (const Buffer& buffer : buffers)
    scatter.outputs.push_back(detail::part_of(buffer, 0, root == rank() ? buffer.count : 0));
  scatter.arithmetic = checked_arithmetic("reduce", buffers, options);
  return submit_after(backend_, operation, options.stream);
}

Work ProcessGroup::allgatherv(const Buffer& input, BufferList outputs, const StreamOptions& options) const {
  check_one_for_each_rank("allgatherv", "outputs", outputs, input, backend_->context());
  return submit_exchange(backend_, op::allgatherv(input, outputs, rank()), {&input, 1}, outputs, options);
}

Work ProcessGroup::alltoallv(BufferList inputs, BufferList outputs, const StreamOptions& options) const {
  const Buffer own = rank() < std::ssize(Buffers(inputs)) ? inputs.begin()[rank()] : Buffer();
  check_one_for_each_rank("alltoallv", "inputs", inputs, own, backend_->context());
  check_one_for_each_rank("alltoallv", "outputs", outputs, own, backend_->context());
  return submit_exchange(backend_, op::alltoallv(inputs, outputs, rank()), inputs, outputs, options);
}

Work ProcessGroup::gather(const Buffer& input, BufferList outputs, int root, const StreamOptions& options) const {
  check_rank("gather", root, backend_->context());
  const Buffers used = root == rank() ? Buffers(outputs) : Buffers();
  if (root == rank()) check_one_for_each_rank("gather", "outputs", used, input, backend_->context());
  return submit_exchange(backend_, op::gather(input, used, root, rank()), {&input, 1}, used, options);
}

Work ProcessGroup::scatter(BufferList inputs, const Buffer& output, int root, const StreamOptions& options) const {
  check_rank("scatter", root, backend_->context());
  const Buffers used = root == rank() ? Buffers(inputs) : Buffers();
  if (root == rank()) check_one_for_each_rank("scatter", "inputs", used, output, backend_->context());
  return submit_exchange(backend_, op::scatter(used, output, root, rank()), used, {&output, 1}, options);
}

Work ProcessGroup::send_recv(const std::vector<PeerBuffer>& sends, const std::vector<PeerBuffer>& recvs,
                             const StreamOptions& options) const {
  const auto buffers_of = [&](const std::vector<PeerBuffer>& messages) {
    std::vector<Buffer> buffers;
    for (const PeerBuffer& message : messages) {
      check_peer("send_recv", message.peer, backend_->context());
      buffers.push_back(message.buffer);
    }
    return buffers;
  };
  return submit_exchange(backend_, op::send_recv(sends, recvs), buffers_of(sends), buffers_of(recvs), options);
}

Work ProcessGroup::send(BufferList buffers, int peer, const StreamOptions& options) const {
  check_peer("send", peer, backend_->context());
  Operation operation = checked_operation(*backend_, "send", buffers, {});
  operation.body = op::Send{to_vector(buffers), peer};
  return submit_after(backend_, operation, options.stream);
}

Work ProcessGroup::recv(BufferList buffers, int peer, const StreamOptions& options) const {
  check_peer("recv", peer, backend_->context());
  Operation operation = checked_operation(*backend_, "recv", {}, buffers);
  operation.body = op::Recv{to_vector(buffers), peer};
  return submit_after(backend_, operation, options.stream);
}

// The operation waits for the stream, so once the host has seen it end, the stream's earlier work has ended too.
void ProcessGroup::barrier(const StreamOptions& options) const {
  backend_->require_own("barrier");
  const Stream stream = detail::stream_or_current(options.stream, device());
  forbid_capture(*backend_, "barrier", stream);
  backend_->wait_stream(stream, false);
  backend_->synchronize(backend_->submit({{"barrier"}, device(), op::Barrier()}));
}

std::optional<Divergence> ProcessGroup::compare_replicas(BufferList buffers, const StreamOptions& options) const {
  constexpr const char* kCall = "compare_replicas";
  const Device where = checked_operation(*backend_, kCall, buffers, {}).device;
  if (!where.is_host()) {
    const Stream producer = detail::stream_or_current(options.stream, where);
    forbid_capture(*backend_, kCall, producer);
    backend_->wait_stream(producer, false);
  }
  return detail::ReplicaCheck::run(*backend_, buffers, where);
}

std::optional<ProcessGroup> ProcessGroup::split(int color, int key) const {
  backend_->require_own("split");
  forbid_capture(*backend_, "split", current_stream(device()));
  auto part = backend_->split(color, key);
  return part ? std::optional(detail::Access::group(std::move(part))) : std::nullopt;
}

Allocation ProcessGroup::allocate(std::size_t size_bytes) const {
  backend_->require_own("allocate");
  if (size_bytes > std::size_t{1} << 48) reject("allocate: {} bytes are more than any memory holds", size_bytes);
  forbid_capture(*backend_, "allocate", current_stream(device()));
  return detail::Access::allocation(backend_->allocate(size_bytes, detail::Memory::group), size_bytes, device());
}

void ProcessGroup::abort(std::string_view reason) const {
  backend_->require_own("abort");
  backend_->context().failure->record({fmt::format("rank {} aborted the group: {}", rank(), reason), {rank()}});
}

void ProcessGroup::check() const {
  backend_->require_own("check");
  backend_->context().failure->refresh_and_check();
}

std::string ProcessGroup::write_flight_record(const std::string& folder) const {
  backend_->require_own("write_flight_record");
  if (folder.empty()) reject("write_flight_record: the folder is empty");
  const detail::Context& context = backend_->context();
  return context.recorder->write(folder, context.rank, context.size, *context.failure);
}

TimeoutExtension::TimeoutExtension(const ProcessGroup& group, std::chrono::milliseconds limit) {
  const detail::Backend& backend = detail::Access::backend(group);
  backend.require_own("TimeoutExtension");
  const detail::Context& context = backend.context();
  const auto end = detail::Clock::now() + detail::checked_timeout(limit);
  const auto& extensions = context.failure->extensions();
  extensions->open(end);
  open_ = {nullptr, [extensions, end, timeout = context.timeout, pid = getpid()](void*) {
             if (getpid() == pid) extensions->close(end, timeout);
           }};
}

}  // namespace gradsync
