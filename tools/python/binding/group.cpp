#include <gradsync/init.hpp>
#include <gradsync/nccl.hpp>
#if GRADSYNC_HAS_MPI
#include <gradsync/mpi.hpp>

#include "comm/bootstrap/mpi/lifetime.hpp"
#endif

#include "comm/bootstrap/launch_environment.hpp"
#include "tools/python/binding/dlpack.hpp"
#include "tools/python/binding/init_options.hpp"

namespace gradsync::python {

namespace {

using Group = const Handle<ProcessGroup>&;
using Buffers = const std::vector<Buffer>&;
using MaybeStream = std::optional<Stream>;

NcclOptions on_device(NcclOptions options, int device) {
  options.device = device;
  return options;
}

std::vector<PeerBuffer> with_peers(const RawBuffers& raw, const std::vector<int>& peers) {
  std::vector<PeerBuffer> messages;
  messages.reserve(peers.size());
  for (std::size_t i = 0; i < peers.size(); ++i) messages.push_back({raw.buffers.at(i), peers[i]});
  return messages;
}

#if GRADSYNC_HAS_MPI
/// `handle` is a communicator's Fortran handle, as mpi4py's `py2f` returns it.
MPI_Comm communicator_of(std::optional<int> handle) { return handle ? MPI_Comm_f2c(*handle) : MPI_COMM_WORLD; }

/// `framework_evidence` is set if PyTorch knows of other ranks, and is quoted in the error if MPI does not.
void start_mpi(std::optional<int> communicator, const std::optional<std::string>& framework_evidence,
               std::int64_t limit_ms) {
  const auto evidence = framework_evidence ? framework_evidence : detail::evidence_of_other_ranks();
  int initialized = 0;
  MPI_Initialized(&initialized);
  // Check before MPI_Init if possible, because MPI_Init aborts the process under some launchers.
  if (initialized == 0 && detail::mpi_world_will_be_one()) detail::reject_running_alone({}, evidence);
  if (!communicator) detail::mpi::start(std::chrono::milliseconds(limit_ms));

  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  if (initialized == 0 || finalized != 0) return;
  int world_size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  if (world_size == 1 && communicator_of(communicator) != MPI_COMM_SELF) detail::reject_running_alone({}, evidence);
}
#endif

}  // namespace

std::vector<PyMethodDef> group_functions() {
  return {
#if GRADSYNC_HAS_MPI
      define("mpi_start", [](std::optional<int> communicator, const std::optional<std::string>& framework_evidence,
                             std::int64_t limit_ms) { start_mpi(communicator, framework_evidence, limit_ms); }),
      define("mpi_group",
             [](std::optional<int> communicator, std::optional<int> device, const NcclOptions& options) {
               return make_mpi_group(communicator_of(communicator), {device, options.timeout, options.diagnostics});
             }),
      define("nccl_group_from_mpi",
             [](std::optional<int> communicator, int device, const NcclOptions& options) {
               return make_nccl_group(communicator_of(communicator), on_device(options, device));
             }),
#endif
      define("launch",
             [] {
               const Launch found = launch();
               return std::tuple(found.launcher, found.rank, found.size, found.local_rank, found.local_size);
             }),
      define("local_device", [] { return local_device(); }),
      define("init", [](const InitOptions& options) { return init(options); }),
      define("nccl_group_from_store",
             [](const Store& store, int rank, int size, int device, const NcclOptions& options) {
               return make_nccl_group(store, rank, size, on_device(options, device));
             }),
      define("group_info",
             [](Group group) {
               return std::tuple(group->rank(), group->size(), group->device(), std::string(group->backend()));
             }),
      define("allreduce",
             [](Group group, Buffers buffers, ReduceOp op, double scale, bool deterministic, MaybeStream stream) {
               return group->allreduce(buffers, {op, scale, deterministic, stream});
             }),
      define("reduce_scatter",
             [](Group group, Buffers inputs, Buffers outputs, ReduceOp op, double scale, bool deterministic,
                MaybeStream stream) {
               return group->reduce_scatter(inputs, outputs, {op, scale, deterministic, stream});
             }),
      define("reduce",
             [](Group group, Buffers buffers, int root, ReduceOp op, double scale, bool deterministic,
                MaybeStream stream) { return group->reduce(buffers, root, {op, scale, deterministic, stream}); }),
      define("allgatherv",
             [](Group group, const RawBuffers& input, const RawBuffers& outputs, MaybeStream stream) {
               return group->allgatherv(input.buffers.at(0), outputs.buffers, {stream});
             }),
      define("alltoallv",
             [](Group group, const RawBuffers& inputs, const RawBuffers& outputs, MaybeStream stream) {
               return group->alltoallv(inputs.buffers, outputs.buffers, {stream});
             }),
      define("gather",
             [](Group group, const RawBuffers& input, const RawBuffers& outputs, int root, MaybeStream stream) {
               return group->gather(input.buffers.at(0), outputs.buffers, root, {stream});
             }),
      define("scatter",
             [](Group group, const RawBuffers& inputs, const RawBuffers& output, int root, MaybeStream stream) {
               return group->scatter(inputs.buffers, output.buffers.at(0), root, {stream});
             }),
      define("send_recv",
             [](Group group, const RawBuffers& sent, const std::vector<int>& to, const RawBuffers& received,
                const std::vector<int>& from, MaybeStream stream) {
               return group->send_recv(with_peers(sent, to), with_peers(received, from), {stream});
             }),
      define("broadcast", [](Group group, const RawBuffers& raw, int root,
                             MaybeStream stream) { return group->broadcast(raw.buffers, root, {stream}); }),
      define("allgather",
             [](Group group, const RawBuffers& inputs, const RawBuffers& outputs, MaybeStream stream) {
               return group->allgather(inputs.buffers, outputs.buffers, {stream});
             }),
      define("alltoall", [](Group group, const RawBuffers& inputs, const RawBuffers& outputs,
                            MaybeStream stream) { return group->alltoall(inputs.buffers, outputs.buffers, {stream}); }),
      define("send", [](Group group, const RawBuffers& raw, int peer,
                        MaybeStream stream) { return group->send(raw.buffers, peer, {stream}); }),
      define("recv", [](Group group, const RawBuffers& raw, int peer,
                        MaybeStream stream) { return group->recv(raw.buffers, peer, {stream}); }),
      define("barrier", [](Group group, MaybeStream stream) { group->barrier({stream}); }),
      define("compare_replicas",
             [](Group group, const RawBuffers& raw, MaybeStream stream) {
               const auto found = group->compare_replicas(raw.buffers, {stream});
               return found ? std::optional(std::tuple(found->buffer, found->ranks)) : std::nullopt;
             }),
      define("split", [](Group group, int color, int key) { return group->split(color, key); }),
      define("allocate", [](Group group, std::size_t size_bytes) { return group->allocate(size_bytes); }),
      define("abort", [](Group group, const std::string& reason) { group->abort(reason); }),
      define("extend_timeout",
             [](Group group, std::int64_t limit_ms) {
               return TimeoutExtension(*group, std::chrono::milliseconds(limit_ms));
             }),
      define("check", [](Group group) { group->check(); }),
      define("write_flight_record",
             [](Group group, const std::string& folder) { return group->write_flight_record(folder); }),
      define("work_wait", [](const Handle<Work>& work, MaybeStream stream) { work->wait({stream}); }),
      define("work_synchronize", [](const Handle<Work>& work) { work->synchronize(); }),
      define("work_done", [](const Handle<Work>& work) { return work->done(); })};
}

}  // namespace gradsync::python
