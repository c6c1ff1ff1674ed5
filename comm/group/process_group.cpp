// The public face of a group: checks the arguments, once for all backends, and turns calls into operations.
#include <gradsync/process_group.hpp>

#include <cmath>

#include "comm/base/reject.hpp"
#include "comm/group/backend.hpp"
#include "comm/group/submit.hpp"

namespace gradsync {
namespace {

using detail::Backend;
using detail::issue;
using detail::Kind;
using detail::make_operation;
using detail::Operation;
using detail::reject;

Operation make_rooted(const Backend& backend, Kind kind, BufferList buffers, int peer) {
  const detail::Context& context = backend.context();
  if (peer < 0 || peer >= context.size) {
    reject("{}: there is no rank {} in a group of {}", name_of(kind), peer, context.size);
  }
  if (kind != Kind::broadcast && peer == context.rank) reject("{}: rank {} is this rank", name_of(kind), peer);
  const BufferList none(nullptr, 0);
  Operation operation =
      kind == Kind::send ? make_operation(backend, kind, buffers, none) : make_operation(backend, kind, none, buffers);
  operation.peer = peer;
  return operation;
}

/// Checks inputs against outputs for an operation that works in blocks, one for each rank.
void check_pairs(const Operation& operation, const detail::Context& context) {
  const char* call = name_of(operation.kind);
  if (operation.inputs.size() != operation.outputs.size()) {
    reject("{}: {} inputs but {} outputs", call, operation.inputs.size(), operation.outputs.size());
  }
  const auto ranks = static_cast<std::size_t>(context.size);
  for (std::size_t i = 0; i < operation.inputs.size(); ++i) {
    const Buffer& input = operation.inputs[i];
    const Buffer& output = operation.outputs[i];
    if (input.dtype != output.dtype) {
      reject("{}: input {} is {} but its output is {}", call, i, name_of(input.dtype), name_of(output.dtype));
    }
    const bool gathers = operation.kind == Kind::allgather;
    const Buffer& whole = gathers ? output : input;
    const Buffer& other = gathers ? input : output;
    const bool exchanges = operation.kind == Kind::alltoall;
    if (whole.count % ranks != 0 || other.count != (exchanges ? whole.count : whole.count / ranks)) {
      reject("{}: input {} has {} elements and its output {}, which does not fit {} ranks", call, i, input.count,
             output.count, ranks);
    }
    const auto start = reinterpret_cast<std::uintptr_t>(whole.data);
    const auto other_start = reinterpret_cast<std::uintptr_t>(other.data);
    const std::size_t other_bytes = detail::size_bytes(other);
    const bool overlap = other_start < start + detail::size_bytes(whole) && start < other_start + other_bytes;
    const bool own_block = !exchanges && other_start == start + (static_cast<std::size_t>(context.rank) * other_bytes);
    if (overlap && !own_block) reject("{}: input {} overlaps its output", call, i);
  }
}

void set_arithmetic(Operation& operation, const ReduceOptions& options) {
  const char* call = name_of(operation.kind);
  operation.arithmetic = {options.op, options.scale, options.deterministic};
  if (options.op > ReduceOp::max) reject("{}: {} is not a ReduceOp", call, static_cast<int>(options.op));
  if (!std::isfinite(options.scale)) reject("{}: the scale is {}", call, options.scale);
  if (options.scale != 1 && !operation.arithmetic.adds()) reject("{}: min and max cannot be scaled", call);
  for (const Buffer& buffer : operation.outputs) {
    if (!detail::is_floating(buffer.dtype) && (options.op == ReduceOp::mean || options.scale != 1)) {
      reject("{}: {} cannot be averaged or scaled", call, name_of(buffer.dtype));
    }
  }
}

}  // namespace

void Work::wait(const StreamOptions& options) const {
  if (!backend_) return;
  backend_->require_own("wait");
  backend_->order(ticket_, detail::stream_or_current(options.stream, backend_->context().device));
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

ProcessGroup::ProcessGroup(std::shared_ptr<Backend> backend) : backend_(std::move(backend)) {}

int ProcessGroup::rank() const { return backend_->context().rank; }
int ProcessGroup::size() const { return backend_->context().size; }
Device ProcessGroup::device() const { return backend_->context().device; }
std::string_view ProcessGroup::backend() const { return backend_->name(); }
bool ProcessGroup::always_deterministic() const { return backend_->always_deterministic(); }

Work ProcessGroup::allreduce(BufferList buffers, const ReduceOptions& options) const {
  Operation operation = make_operation(*backend_, Kind::allreduce, BufferList(nullptr, 0), buffers);
  set_arithmetic(operation, options);
  // A backend reduces one type at a time. Operations finish in order, so the last one's `Work` stands for all.
  Work work;
  for (const Buffer* first = buffers.begin(); first != buffers.end();) {
    const Buffer* last = std::find_if(first, buffers.end(), [&](const Buffer& b) { return b.dtype != first->dtype; });
    operation.dtype = first->dtype;
    operation.outputs.assign(first, last);
    work = issue(backend_, operation, options.stream);
    first = last;
  }
  return work;
}

Work ProcessGroup::broadcast(BufferList buffers, int root, const StreamOptions& options) const {
  return issue(backend_, make_rooted(*backend_, Kind::broadcast, buffers, root), options.stream);
}

Work ProcessGroup::allgather(BufferList inputs, BufferList outputs, const StreamOptions& options) const {
  Operation operation = make_operation(*backend_, Kind::allgather, inputs, outputs);
  check_pairs(operation, backend_->context());
  return issue(backend_, std::move(operation), options.stream);
}

Work ProcessGroup::reduce_scatter(BufferList inputs, BufferList outputs, const ReduceOptions& options) const {
  Operation operation = make_operation(*backend_, Kind::reduce_scatter, inputs, outputs);
  check_pairs(operation, backend_->context());
  set_arithmetic(operation, options);
  return issue(backend_, std::move(operation), options.stream);
}

Work ProcessGroup::alltoall(BufferList inputs, BufferList outputs, const StreamOptions& options) const {
  Operation operation = make_operation(*backend_, Kind::alltoall, inputs, outputs);
  check_pairs(operation, backend_->context());
  return issue(backend_, std::move(operation), options.stream);
}

Work ProcessGroup::send(BufferList buffers, int peer, const StreamOptions& options) const {
  return issue(backend_, make_rooted(*backend_, Kind::send, buffers, peer), options.stream);
}

Work ProcessGroup::recv(BufferList buffers, int peer, const StreamOptions& options) const {
  return issue(backend_, make_rooted(*backend_, Kind::recv, buffers, peer), options.stream);
}

void ProcessGroup::barrier(const StreamOptions& options) const {
  backend_->require_own("barrier");
  const Stream stream = detail::stream_or_current(options.stream, device());
  backend_->forbid_capture("barrier", stream);
  backend_->barrier(stream);
}

std::optional<Divergence> ProcessGroup::compare_replicas(BufferList buffers, const StreamOptions& options) const {
  constexpr const char* kCall = "compare_replicas";
  const Operation operation = make_operation(*backend_, Kind::digest, buffers, BufferList(nullptr, 0), kCall);
  if (!operation.device.is_host()) {
    const Stream stream = detail::stream_or_current(options.stream, device());
    backend_->forbid_capture(kCall, stream);
    backend_->wait_stream(stream, false);
  }
  return backend_->compare_replicas(operation);
}

std::optional<ProcessGroup> ProcessGroup::split(int color, int key) const {
  backend_->require_own("split");
  backend_->forbid_capture("split", current_stream(device()));
  auto part = backend_->split(color, key);
  return part ? std::optional(detail::Access::group(std::move(part))) : std::nullopt;
}

Allocation ProcessGroup::allocate(std::size_t size_bytes) const {
  backend_->require_own("allocate");
  if (size_bytes > std::size_t{1} << 48) reject("allocate: {} bytes are more than any memory holds", size_bytes);
  backend_->forbid_capture("allocate", current_stream(device()));
  return detail::Access::allocation(backend_->allocate(size_bytes, Backend::Memory::group), size_bytes, device());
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

}  // namespace gradsync
