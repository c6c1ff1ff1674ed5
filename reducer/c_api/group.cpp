// The C API of `ProcessGroup`: creating a group, its collectives, and their work handles.
#include <gradsync/init.hpp>
#include <gradsync/nccl.hpp>

#include "reducer/c_api/boundary.hpp"
#if GRADSYNC_HAS_MPI
#include <gradsync/gradsync_mpi.h>

#include <gradsync/mpi.hpp>
#endif

struct gradsync_allocation {  // NOLINT(readability-identifier-naming): C's name
  gradsync::Allocation allocation;
};

namespace gradsync::detail::c_api {
namespace {

/// Converts the options of any group. A group for host memory uses only the timeout and the diagnostics.
NcclOptions group_options_from(const gradsync_group_options* from_caller, int device) {
  const auto options = read_sized(from_caller, "options");
  Diagnostics diagnostics{options.check_operations, text_or_empty(options.flight_record_folder)};
  if (options.log_level != 0)
    diagnostics.log_level = enum_from(options.log_level, GRADSYNC_LOG_DEBUG, LogLevel::off, "log_level");
  if (options.log_sink != nullptr) {
    diagnostics.log_sink = [sink = options.log_sink, context = options.log_context](LogLevel level, int rank,
                                                                                    std::string_view line) {
      sink(context, GRADSYNC_LOG_DEBUG + static_cast<int>(level), rank, std::string(line).c_str());
    };
  }
  return {.device = device,
          .timeout = options.timeout_ms == 0 ? kDefaultTimeout : std::chrono::milliseconds(options.timeout_ms),
          .diagnostics = std::move(diagnostics),
          .min_ctas = options.min_ctas,
          .max_ctas = options.max_ctas,
          .max_kernel_blocks = options.max_kernel_blocks,
          .register_memory = !options.no_register_memory,
          .blocking_launches = options.blocking_launches,
          .compare_collectives = !options.no_compare_collectives};
}

Store store_from(const gradsync_store* from_caller) {
  const auto store = read_sized(&non_null(from_caller, "store"), "store");
  if (store.set == nullptr || store.get == nullptr) reject("the store needs both `set` and `get`");
  const auto set = [store](const std::string& key, const std::string& value) {
    if (store.set(store.context, key.c_str(), value.c_str()) != 0) throw std::runtime_error("the store's `set` failed");
  };
  const auto get = [store](const std::string& key) -> std::optional<std::string> {
    constexpr std::size_t kLongestValue = std::size_t{64} << 10;
    std::vector<char> value(kLongestValue + 1);
    const int found = store.get(store.context, key.c_str(), value.data(), value.size());
    if (found < 0) throw std::runtime_error("the store's `get` failed");
    if (found == 0) return std::nullopt;
    return std::string(value.begin(), std::ranges::find(value, '\0'));
  };
  if (store.set_if_absent == nullptr) return {set, get};
  const auto set_if_absent = [store, get](const std::string& key, const std::string& value) {
    const bool is_set = store.set_if_absent(store.context, key.c_str(), value.c_str()) == 0;
    if (const auto holds = is_set ? get(key) : std::nullopt) return *holds;
    throw std::runtime_error("the store's `set_if_absent` failed");
  };
  return {set, get, set_if_absent};
}

int device_to_c(Device device) { return device.is_host() ? GRADSYNC_HOST : device.index(); }

template <class Make>
gradsync_status start_group(int device, const gradsync_group_options* options, gradsync_group** group, Make make) {
  return guarded([&] {
    gradsync_group*& handle = non_null(group, "group");
    handle = new gradsync_group{make(group_options_from(options, device))};
  });
}

ReduceOptions reduce_options_from(const gradsync_reduce_options* from_caller, void* stream) {
  const auto options = read_sized(from_caller, "options");
  return {op_from(options.op, ReduceOp::sum), options.scale == 0 ? 1 : options.scale, options.deterministic,
          Stream(stream)};
}

/// Runs `issue(group, convert)`, which starts an operation. `convert(buffers)` converts an array of `count` C buffers.
template <class Issue>
gradsync_status enqueue(gradsync_group* handle, std::size_t count, void* stream, gradsync_work** work, Issue issue) {
  return guarded([&] {
    const ProcessGroup& group = non_null(handle, "group").group;
    const auto convert = [&](const gradsync_buffer* buffers) { return buffers_from(buffers, count, group.device()); };
    return_or_wait(work, stream, [&] { return issue(group, convert); });
  });
}

std::vector<Buffer> one_for_each_rank(const gradsync_buffer* buffers, const ProcessGroup& group, bool used = true) {
  return buffers_from(buffers, used ? static_cast<std::size_t>(group.size()) : 0, group.device());
}

}  // namespace

InitOptions init_options_from(const gradsync_init_options* from_caller, int device) {
  const auto options = read_sized(from_caller, "options");
  const NcclOptions all = group_options_from(options.group_options, device);
  if (options.world_size == 0 && options.rank != 0) reject("`rank` is {}, but `world_size` is not set", options.rank);
  const bool numbered = options.world_size != 0;
  return {.device = device == GRADSYNC_HOST ? Device::host() : Device::cuda(device),
          .timeout = all.timeout,
          .diagnostics = all.diagnostics,
          .rank = numbered ? std::optional(options.rank) : std::nullopt,
          .size = numbered ? std::optional(options.world_size) : std::nullopt,
          .store = options.store == nullptr ? Store{} : store_from(options.store),
          .nccl = all};
}

}  // namespace gradsync::detail::c_api

using namespace gradsync::detail::c_api;
using gradsync::NcclOptions;
using gradsync::ProcessGroup;
using gradsync::Stream;

gradsync_status gradsync_launch(gradsync_launch_info* info) {
  return guarded([&] {
    const gradsync::Launch found = gradsync::launch();
    gradsync_launch_info ours{
        0, {}, found.rank, found.size, found.local_rank.value_or(-1), found.local_size.value_or(-1)};
    found.launcher.copy(ours.launcher, sizeof(ours.launcher) - 1);
    write_sized(ours, info, "info");
  });
}

gradsync_status gradsync_local_device(int* device) {
  return guarded([&] { non_null(device, "device") = device_to_c(gradsync::local_device()); });
}

gradsync_status gradsync_init(int device, const gradsync_init_options* options, gradsync_group** group) {
  return guarded([&] {
    gradsync_group*& handle = non_null(group, "group");
    handle = new gradsync_group{gradsync::init(init_options_from(options, device))};
  });
}

#if GRADSYNC_HAS_MPI
gradsync_status gradsync_mpi_group(MPI_Comm communicator, int device, const gradsync_group_options* options,
                                   gradsync_group** group) {
  return start_group(device, options, group, [&](const NcclOptions& all) {
    const auto gpu = device == GRADSYNC_HOST ? std::nullopt : std::optional(device);
    return gradsync::make_mpi_group(communicator, {gpu, all.timeout, all.diagnostics});
  });
}

gradsync_status gradsync_nccl_group_from_mpi(MPI_Comm communicator, int device, const gradsync_group_options* options,
                                             gradsync_group** group) {
  return start_group(device, options, group,
                     [&](const NcclOptions& all) { return make_nccl_group(communicator, all); });
}
#endif

gradsync_status gradsync_nccl_group_from_store(const gradsync_store* store, int rank, int size, int device,
                                               const gradsync_group_options* options, gradsync_group** group) {
  return start_group(device, options, group,
                     [&](const NcclOptions& all) { return make_nccl_group(store_from(store), rank, size, all); });
}

gradsync_status gradsync_nccl_group_from_directory(const char* path, int rank, int size, int device,
                                                   const gradsync_group_options* options, gradsync_group** group) {
  return start_group(device, options, group, [&](const NcclOptions& all) {
    return make_nccl_group(gradsync::directory_store(text_or_empty(path)), rank, size, all);
  });
}

gradsync_status gradsync_nccl_group_from_comm(ncclComm* communicator, int device, const gradsync_group_options* options,
                                              gradsync_group** group) {
  return start_group(device, options, group,
                     [&](const NcclOptions& all) { return make_nccl_group_from(communicator, all); });
}

gradsync_status gradsync_group_split(gradsync_group* group, int color, int key, gradsync_group** part) {
  return guarded([&] {
    gradsync_group*& handle = non_null(part, "part");
    const auto made = non_null(group, "group").group.split(color, key);
    handle = made ? new gradsync_group{*made} : nullptr;
  });
}

void gradsync_group_destroy(gradsync_group* group) { delete group; }

int gradsync_group_rank(const gradsync_group* group) { return group == nullptr ? -1 : group->group.rank(); }
int gradsync_group_size(const gradsync_group* group) { return group == nullptr ? -1 : group->group.size(); }

int gradsync_group_device(const gradsync_group* group) {
  return group == nullptr ? GRADSYNC_HOST : device_to_c(group->group.device());
}

const char* gradsync_group_backend(const gradsync_group* group) {
  if (group == nullptr) return "";
  // The C++ name is a view, which need not end in a terminator.
  if (group->group.backend() == "ucx") return "ucx";
  return group->group.backend() == "mpi" ? "mpi" : "nccl";
}

gradsync_status gradsync_group_abort(gradsync_group* group, const char* reason) {
  return guarded([&] { non_null(group, "group").group.abort(text_or_empty(reason)); });
}

gradsync_status gradsync_timeout_extension_begin(gradsync_group* group, int64_t limit_ms,
                                                 gradsync_timeout_extension** extension) {
  return guarded([&] {
    gradsync_timeout_extension*& made = non_null(extension, "extension");
    made = new gradsync_timeout_extension{{non_null(group, "group").group, std::chrono::milliseconds(limit_ms)}};
  });
}

void gradsync_timeout_extension_end(gradsync_timeout_extension* extension) { delete extension; }

gradsync_status gradsync_group_check(gradsync_group* group) {
  return guarded([&] { non_null(group, "group").group.check(); });
}

gradsync_status gradsync_group_write_flight_record(gradsync_group* group, const char* folder) {
  return guarded([&] { non_null(group, "group").group.write_flight_record(text_or_empty(folder)); });
}

gradsync_status gradsync_allocate(gradsync_group* group, size_t size_bytes, gradsync_allocation** allocation,
                                  void** data) {
  return guarded([&] {
    gradsync_allocation*& handle = non_null(allocation, "allocation");
    void*& address = non_null(data, "data");
    handle = new gradsync_allocation{non_null(group, "group").group.allocate(size_bytes)};
    address = handle->allocation.data();
  });
}

void gradsync_allocation_destroy(gradsync_allocation* allocation) { delete allocation; }

gradsync_status gradsync_allreduce(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                   const gradsync_reduce_options* options, void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.allreduce(convert(buffers), reduce_options_from(options, stream));
  });
}

gradsync_status gradsync_reduce_scatter(gradsync_group* group, const gradsync_buffer* inputs,
                                        const gradsync_buffer* outputs, size_t count,
                                        const gradsync_reduce_options* options, void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.reduce_scatter(convert(inputs), convert(outputs), reduce_options_from(options, stream));
  });
}

gradsync_status gradsync_reduce(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int root,
                                const gradsync_reduce_options* options, void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.reduce(convert(buffers), root, reduce_options_from(options, stream));
  });
}

gradsync_status gradsync_broadcast(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int root,
                                   void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.broadcast(convert(buffers), root, {Stream(stream)});
  });
}

gradsync_status gradsync_allgather(gradsync_group* group, const gradsync_buffer* inputs, const gradsync_buffer* outputs,
                                   size_t count, void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.allgather(convert(inputs), convert(outputs), {Stream(stream)});
  });
}

gradsync_status gradsync_alltoall(gradsync_group* group, const gradsync_buffer* inputs, const gradsync_buffer* outputs,
                                  size_t count, void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.alltoall(convert(inputs), convert(outputs), {Stream(stream)});
  });
}

gradsync_status gradsync_send(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int peer,
                              void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.send(convert(buffers), peer, {Stream(stream)});
  });
}

gradsync_status gradsync_recv(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int peer,
                              void* stream, gradsync_work** work) {
  return enqueue(group, count, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.recv(convert(buffers), peer, {Stream(stream)});
  });
}

gradsync_status gradsync_send_recv(gradsync_group* group, const gradsync_peer_buffer* sends, size_t send_count,
                                   const gradsync_peer_buffer* recvs, size_t recv_count, void* stream,
                                   gradsync_work** work) {
  return enqueue(group, 0, stream, work, [&](const ProcessGroup& ranks, auto /*convert*/) {
    const auto convert = [&](std::span<const gradsync_peer_buffer> given) {
      std::vector<gradsync::PeerBuffer> messages;
      for (const auto& [buffer, peer] : given) messages.push_back({buffer_from(buffer, ranks.device()), peer});
      return messages;
    };
    return ranks.send_recv(convert(non_null(sends, send_count, "sends")), convert(non_null(recvs, recv_count, "recvs")),
                           {Stream(stream)});
  });
}

gradsync_status gradsync_allgatherv(gradsync_group* group, const gradsync_buffer* input, const gradsync_buffer* outputs,
                                    void* stream, gradsync_work** work) {
  return enqueue(group, 1, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.allgatherv(convert(input)[0], one_for_each_rank(outputs, ranks), {Stream(stream)});
  });
}

gradsync_status gradsync_alltoallv(gradsync_group* group, const gradsync_buffer* inputs, const gradsync_buffer* outputs,
                                   void* stream, gradsync_work** work) {
  return enqueue(group, 0, stream, work, [&](const ProcessGroup& ranks, auto /*convert*/) {
    return ranks.alltoallv(one_for_each_rank(inputs, ranks), one_for_each_rank(outputs, ranks), {Stream(stream)});
  });
}

gradsync_status gradsync_gather(gradsync_group* group, const gradsync_buffer* input, const gradsync_buffer* outputs,
                                int root, void* stream, gradsync_work** work) {
  return enqueue(group, 1, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.gather(convert(input)[0], one_for_each_rank(outputs, ranks, root == ranks.rank()), root,
                        {Stream(stream)});
  });
}

gradsync_status gradsync_scatter(gradsync_group* group, const gradsync_buffer* inputs, const gradsync_buffer* output,
                                 int root, void* stream, gradsync_work** work) {
  return enqueue(group, 1, stream, work, [&](const ProcessGroup& ranks, auto convert) {
    return ranks.scatter(one_for_each_rank(inputs, ranks, root == ranks.rank()), convert(output)[0], root,
                         {Stream(stream)});
  });
}

gradsync_status gradsync_barrier(gradsync_group* group, void* stream) {
  return guarded([&] { non_null(group, "group").group.barrier({Stream(stream)}); });
}

gradsync_status gradsync_compare_replicas(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                          void* stream, size_t* first_different, bool* outvoted) {
  return guarded([&] {
    const ProcessGroup& ranks = non_null(group, "group").group;
    size_t& first = non_null(first_different, "first_different");
    const auto found = ranks.compare_replicas(buffers_from(buffers, count, ranks.device()), {Stream(stream)})
                           .value_or(gradsync::Divergence{count});
    first = found.buffer;
    if (outvoted == nullptr) return;
    std::fill_n(outvoted, ranks.size(), false);
    for (const int rank : found.ranks) outvoted[rank] = true;
  });
}

gradsync_status gradsync_work_wait(gradsync_work* work, void* stream) {
  return guarded([&] { non_null(work, "work").work.wait({Stream(stream)}); });
}

gradsync_status gradsync_work_synchronize(gradsync_work* work) {
  return guarded([&] { non_null(work, "work").work.synchronize(); });
}

gradsync_status gradsync_work_done(gradsync_work* work, bool* done) {
  return guarded([&] { non_null(done, "done") = non_null(work, "work").work.done(); });
}

void gradsync_work_destroy(gradsync_work* work) { delete work; }
