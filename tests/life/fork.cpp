#include <gradsync/gradsync_mpi.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <tuple>
#include <utility>

#include "comm/host/shm/fork_guard.hpp"
#include "tests/life/scenario.hpp"

namespace gradsync::test::life {
namespace {

/// Forks a child that runs `body` and then calls `exit`. The child starts only after the parent has run `meanwhile`.
/// Returns the child's wait status.
int in_child(const std::function<void()>& body, const std::function<void()>& meanwhile = {}) {
  std::array<int, 2> ends{};
  expect(pipe(ends.data()) == 0, "a pipe");
  const pid_t child = fork();
  expect(child >= 0, "a child");
  char go = 0;
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    alarm(60);
    expect(read(ends[0], &go, 1) == 1, "the parent's word");
    body();
    std::exit(0);
  }
  if (meanwhile) meanwhile();
  int status = 0;
  expect(write(ends[1], &go, 1) == 1 && waitpid(child, &status, 0) == child, "the child's end");
  for (const int end : ends) close(end);
  return status;
}

bool is_rejected_as_forked(const std::function<void()>& call) {
  try {
    call();
  } catch (const UsageError& error) {
    return std::string_view(error.what()).find("forked child") != std::string_view::npos;
  }
  return false;
}

}  // namespace

void child_writes_and_reads(const Job& job) {
  const ProcessGroup group = job.make_group();
  Reducer reducer(group, {{.shape = {100'000}}});
  const Allocation memory = group.allocate(4000);
  auto* gradient = static_cast<float*>(reducer.gradient(0).data);
  auto* weights = static_cast<float*>(memory.data());
  weights[999] = 1;
  const auto child = [&] {
    expect(weights[999] == 1 && gradient[99'999] == static_cast<float>(job.rank + 1), "the values at the fork");
    std::fill_n(gradient, 100'000, 0);
    weights[999] = 3;
    expect(in_child([&] { expect(weights[999] == 3, "the child's value"); }) == 0, "a healthy grandchild");
  };
  check_step(group, reducer, [&] { expect(in_child(child, [&] { weights[999] = 2; }) == 0, "a healthy child"); });
  expect(weights[999] == 2, "the parent's own value");
}

void child_touches_large_memory(const Job& job) {
  const ProcessGroup group = job.make_group();
  Reducer reducer(group, {{.shape = {(detail::host::ForkGuard::kMostCopiedBytes / sizeof(float)) + 1}}});
  const Allocation small = group.allocate(4);
  volatile float* gradient = static_cast<float*>(reducer.gradient(0).data);
  const auto faults = [](int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV; };
  check_step(group, reducer, [&] {
    expect(in_child([&] { *static_cast<float*>(small.data()) = 1; }) == 0, "a copy of the small allocation");
    expect(faults(in_child([&] { gradient[0] = 0; })), "a fault for a write");
    expect(faults(in_child([&] { std::_Exit(static_cast<int>(gradient[0])); })), "a fault for a read");
  });
}

void child_calls_and_exits(const Job& job) {
  const auto new_group = [&] { std::ignore = job.make_group(); };
  expect(in_child([&] { expect(is_rejected_as_forked(new_group), "no MPI before the first group"); }) == 0,
         "a rejection");

  std::optional group = job.make_group();
  std::optional<Reducer> reducer(std::in_place, *group, std::vector<Parameter>{{.shape = {1000}}});
  std::optional memory = group->allocate(4);
  const Buffer buffer = memory->as(DType::f32);
  std::optional work = group->allreduce(buffer);
  work->synchronize();
  reducer->begin({.sync = false});
  reducer->mark_ready(0);
  const Step step = reducer->finish();
  gradsync_group* c_group = nullptr;
  expect(gradsync_mpi_group(MPI_COMM_WORLD, GRADSYNC_HOST, nullptr, &c_group) == GRADSYNC_OK, "a group for C");

  const std::vector<std::function<void()>> calls{new_group,
                                                 [&] { group->allreduce(buffer); },
                                                 [&] { group->broadcast(buffer, 0); },
                                                 [&] { group->barrier(); },
                                                 [&] { std::ignore = group->compare_replicas(buffer); },
                                                 [&] { std::ignore = group->split(0); },
                                                 [&] { std::ignore = group->allocate(4); },
                                                 [&] { group->abort("from the child"); },
                                                 [&] { group->check(); },
                                                 [&] { group->write_flight_record("/dev/null/x"); },
                                                 [&] { work->wait(); },
                                                 [&] { work->synchronize(); },
                                                 [&] { std::ignore = work->done(); },
                                                 [&] { const Reducer another(*group, {{.shape = {1}}}); },
                                                 [&] { reducer->begin(); },
                                                 [&] { reducer->mark_ready(0); },
                                                 [&] { reducer->zero_gradients(); },
                                                 [&] { reducer->finish(); },
                                                 [&] { step.synchronize(); }};
  const auto child = [&] {
    expect(group->rank() == job.rank && group->size() == job.size, "the parent's rank");
    for (const auto& call : calls) expect(is_rejected_as_forked(call), "a rejection");
    expect(gradsync_group_abort(c_group, "from the child") == GRADSYNC_USAGE_ERROR, "a rejection in C");
    gradsync_group_destroy(c_group);
    // If an exception destroyed these objects in the parent, the group would fail. In the child it must have no effect.
    try {
      const auto all = std::tuple(std::exchange(reducer, {}), std::exchange(group, {}), std::exchange(memory, {}),
                                  std::exchange(work, {}));
      throw std::runtime_error("the child fails");
    } catch (const std::runtime_error&) {
      std::exit(7);
    }
  };
  for (int round = 0; round < 3; ++round) {
    check_step(*group, *reducer, [&] { expect(WEXITSTATUS(in_child(child)) == 7, "the child's own status"); });
  }
  expect(gradsync_group_check(c_group) == GRADSYNC_OK, "a healthy group in C");
  gradsync_group_destroy(c_group);
}

}  // namespace gradsync::test::life
