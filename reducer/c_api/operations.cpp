// A group's operations, in C.
#include "reducer/c_api/boundary.hpp"

namespace gradsync::detail::c_api {
namespace {

ReduceOptions reduce_options_from(const gradsync_reduce_options* theirs, void* stream) {
  const auto options = read_sized(theirs, "options");
  return {op_from(options.op, ReduceOp::sum), options.scale == 0 ? 1 : options.scale, options.deterministic,
          Stream(stream)};
}

/// `issue(group, list)` returns the work, and `list(buffers)` converts `count` buffers.
template <class Issue>
gradsync_status operate(gradsync_group* handle, std::size_t count, void* stream, gradsync_work** work, Issue issue) {
  return guarded([&] {
    const ProcessGroup& group = given(handle, "group").group;
    const auto list = [&](const gradsync_buffer* buffers) { return buffers_from(buffers, count, group.device()); };
    hand_over(work, stream, [&] { return issue(group, list); });
  });
}

}  // namespace
}  // namespace gradsync::detail::c_api

using namespace gradsync::detail::c_api;
using gradsync::ProcessGroup;
using gradsync::Stream;

gradsync_status gradsync_allreduce(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                   const gradsync_reduce_options* options, void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.allreduce(list(buffers), reduce_options_from(options, stream));
  });
}

gradsync_status gradsync_reduce_scatter(gradsync_group* group, const gradsync_buffer* inputs,
                                        const gradsync_buffer* outputs, size_t count,
                                        const gradsync_reduce_options* options, void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.reduce_scatter(list(inputs), list(outputs), reduce_options_from(options, stream));
  });
}

gradsync_status gradsync_broadcast(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int root,
                                   void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.broadcast(list(buffers), root, {Stream(stream)});
  });
}

gradsync_status gradsync_allgather(gradsync_group* group, const gradsync_buffer* inputs, const gradsync_buffer* outputs,
                                   size_t count, void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.allgather(list(inputs), list(outputs), {Stream(stream)});
  });
}

gradsync_status gradsync_alltoall(gradsync_group* group, const gradsync_buffer* inputs, const gradsync_buffer* outputs,
                                  size_t count, void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.alltoall(list(inputs), list(outputs), {Stream(stream)});
  });
}

gradsync_status gradsync_send(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int peer,
                              void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.send(list(buffers), peer, {Stream(stream)});
  });
}

gradsync_status gradsync_recv(gradsync_group* group, const gradsync_buffer* buffers, size_t count, int peer,
                              void* stream, gradsync_work** work) {
  return operate(group, count, stream, work, [&](const ProcessGroup& ranks, auto list) {
    return ranks.recv(list(buffers), peer, {Stream(stream)});
  });
}

gradsync_status gradsync_barrier(gradsync_group* group, void* stream) {
  return guarded([&] { given(group, "group").group.barrier({Stream(stream)}); });
}

gradsync_status gradsync_compare_replicas(gradsync_group* group, const gradsync_buffer* buffers, size_t count,
                                          void* stream, size_t* first_different, bool* outvoted) {
  return guarded([&] {
    const ProcessGroup& ranks = given(group, "group").group;
    size_t& first = given(first_different, "first_different");
    const auto found = ranks.compare_replicas(buffers_from(buffers, count, ranks.device()), {Stream(stream)})
                           .value_or(gradsync::Divergence{count});
    first = found.buffer;
    if (outvoted == nullptr) return;
    std::fill_n(outvoted, ranks.size(), false);
    for (const int rank : found.ranks) outvoted[rank] = true;
  });
}

gradsync_status gradsync_work_wait(gradsync_work* work, void* stream) {
  return guarded([&] { given(work, "work").work.wait({Stream(stream)}); });
}

gradsync_status gradsync_work_synchronize(gradsync_work* work) {
  return guarded([&] { given(work, "work").work.synchronize(); });
}

gradsync_status gradsync_work_done(gradsync_work* work, bool* done) {
  return guarded([&] { given(done, "done") = given(work, "work").work.done(); });
}

void gradsync_work_destroy(gradsync_work* work) { delete work; }
