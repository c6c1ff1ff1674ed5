#include <dlfcn.h>
#include <fmt/core.h>
#include <gradsync/gradsync_mpi.h>
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "comm/bootstrap/mpi/side_channel.hpp"
#include "tests/life/scenario.hpp"

namespace {

/// How many more threads `pthread_create` will start. A negative value means that there is no limit.
std::atomic<int> threads_left = -1;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved ones
int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*), void* argument) noexcept {
  static const auto real = reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  if (threads_left == 0) return EAGAIN;
  if (threads_left > 0) --threads_left;
  return real(thread, attributes, run, argument);
}

namespace gradsync::test::life {
namespace {

using namespace std::chrono_literals;

void train_once(const ProcessGroup& group) {
  Reducer reducer(group, {{.shape = {100}}});
  check_step(group, reducer);
}

void expect_rendezvous_timeout(const Job& job, std::chrono::milliseconds timeout, const std::vector<int>& culprits) {
  try {
    std::ignore = job.make_group(timeout);
  } catch (const TimeoutError& error) {
    fmt::print("{}\n", error.what());
    return expect(error.culprits() == culprits, fmt::format("other culprits than in: {}", error.what()));
  }
  expect(false, "a timeout");
}

}  // namespace

// The argument names the communicator to use. "c" means MPI_COMM_WORLD through the C API.
void report_size(const Job& job) {
  MPI_Comm communicator = job.argument == "self" ? MPI_COMM_SELF : MPI_COMM_WORLD;
  if (job.argument == "split") MPI_Comm_split(MPI_COMM_WORLD, job.rank, 0, &communicator);
  if (job.argument == "c") {
    gradsync_group* group = nullptr;
    if (gradsync_mpi_group(communicator, GRADSYNC_HOST, nullptr, &group) == GRADSYNC_USAGE_ERROR)
      return fmt::print("rejected: {}\n", gradsync_error_message());
    fmt::print("size {}\n", gradsync_group_size(group));
    return gradsync_group_destroy(group);
  }
  try {
    fmt::print("size {}\n", job.make_group(60s, communicator).size());
  } catch (const UsageError& error) {
    fmt::print("rejected: {}\n", error.what());
  }
}

// Rank 2 misses the rendezvous. Rank 0 times out twice during rank 1's single, longer attempt. Then all three retry.
void retry_rendezvous(const Job& job) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (job.rank == 0) expect_rendezvous_timeout(job, 1s, {2});
  if (job.rank < 2) expect_rendezvous_timeout(job, job.rank == 0 ? 100ms : 4s, {2});
  MPI_Barrier(MPI_COMM_WORLD);
  train_once(job.make_group());
}

// Rank 1 reaches the rendezvous only after rank 0 has timed out, and must not blame rank 0.
void arrive_after_timeout(const Job& job) {
  if (job.rank == 0) expect_rendezvous_timeout(job, 100ms, {1});
  MPI_Barrier(MPI_COMM_WORLD);
  if (job.rank == 1) expect_rendezvous_timeout(job, 100ms, {});
  MPI_Barrier(MPI_COMM_WORLD);
  train_once(job.make_group());
}

void leave_nothing_pending(const Job& job) {
  if (job.argument == "failed") {
    const ProcessGroup group = job.make_group();
    // The message is too large for MPI to send eagerly, so the send stays pending.
    const Allocation memory = group.allocate(std::size_t{1} << 20);
    if (job.rank == 0) group.send(memory.as(DType::u8), 1);
    MPI_Barrier(MPI_COMM_WORLD);
    std::this_thread::sleep_for(200ms);
    group.abort("enough");
    return;
  }
  for (int round = 0; round < 3; ++round) {
    const ProcessGroup group = job.make_group();
    train_once(group);
    if (const auto part = group.split(job.rank % 2)) train_once(*part);
    if (job.rank == round) std::this_thread::sleep_for(100ms);
  }
}

// Rank 0 sends a message and closes its side channel at once. Rank 1 must still receive the message. Rank 2 has closed
// its channel before anything is sent.
void deliver_last_message(const Job& job) {
  detail::Failure failure;
  auto channel = detail::mpi::make_side_channel(MPI_COMM_WORLD, {failure, 60s, {"start-up"}});
  if (job.rank == 2) channel.reset();
  MPI_Barrier(MPI_COMM_WORLD);
  const std::string text(std::stoul(job.argument), 'x');
  if (job.rank == 0) channel->announce({detail::SideChannel::Topic::question, text});
  if (job.rank != 1) return;
  std::vector<detail::SideChannel::Message> messages;
  const auto arrived = [&] { return !(messages = channel->receive({})).empty(); };
  expect(detail::poll_until(detail::Clock::now() + 60s, arrived) && messages[0].text == text, "the last message");
}

// Allows one more thread in each attempt, until a group can be created, used and split.
void run_out_of_threads(const Job& job) {
  int failures = 0;
  for (bool succeeded = false; !succeeded;) {
    MPI_Barrier(MPI_COMM_WORLD);
    threads_left = failures;
    try {
      const ProcessGroup group = job.make_group();
      train_once(group);
      if (const auto part = group.split(0)) train_once(*part);
      succeeded = true;
    } catch (const GroupError&) {
      ++failures;
    }
    threads_left = -1;
  }
  expect(failures > 0, "a lack of threads to be noticed");
}

// Rank 1 is killed. Rank 0 notices only at the timeout, and then prints a line where a trainer would save a checkpoint.
void outlive_a_rank(const Job& job) {
  const ProcessGroup group = job.make_group(std::chrono::seconds(std::stoi(job.argument)));
  group.barrier();
  if (job.rank == 1) std::raise(SIGKILL);
  try {
    group.barrier();
  } catch (const GroupError& error) {
    fmt::print("saved after: {}\n", error.what());
  }
  std::exit(1);
}

}  // namespace gradsync::test::life
