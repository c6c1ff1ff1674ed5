// Measures what gradsync asks of NVIDIA's NCCL on the simulated host, beside bare calls for the same buckets in the
// same run. No kernel of NCCL's runs there, so these are the host's times and the device's counts, and never a GPU's
// times.
//
//     mpirun --oversubscribe --bind-to none -n 8 build/tests/costs/nccl-costs tools/traces/gpt2.jsonl
//
// It exits with 1 if a target is missed.
#include <fmt/core.h>
#include <nccl.h>

#include <algorithm>
#include <thread>

#include <gradsync/mpi.hpp>
#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>

#include "comm/device/cuda/runtime.hpp"
#include "comm/nccl/library.hpp"
#include "tests/sim/sim.hpp"
#include "tests/support/machine.hpp"

namespace gradsync::test {
namespace {

namespace cuda = detail::cuda;
namespace nccl = detail::nccl;
using detail::Clock;
using sim::Counts;
using namespace std::chrono_literals;

constexpr double kMiB = 1 << 20;
constexpr int kTimedSteps = 5;

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(share * static_cast<double>(values.size() - 1))];
}

/// Unlike MPI's own, it leaves the cores to a rank that is being timed.
void quiet_barrier() {
  // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the request is completed by MPI_Test
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0;) std::this_thread::sleep_for(2ms);
  // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
}

/// A communicator and a stream, as a program without gradsync has them.
class Bare {
 public:
  Bare(int rank, int size) {
    ncclUniqueId id{};
    if (rank == 0) nccl::check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
    nccl::check(ncclCommInitRank(&communicator_, size, id, rank), "ncclCommInitRank");
  }
  ~Bare() { ncclCommDestroy(communicator_); }
  Bare(const Bare&) = delete;
  Bare& operator=(const Bare&) = delete;

  [[nodiscard]] Stream stream() const { return stream_.view(); }
  void allreduce(const Buffer& bucket) const {
    nccl::check(ncclAllReduce(bucket.data, bucket.data, bucket.count, nccl::nccl_type(bucket.dtype), ncclSum,
                              communicator_, stream_.get()),
                "ncclAllReduce");
  }

 private:
  ncclComm_t communicator_ = nullptr;
  cuda::OwnedStream stream_;
};

class Costs {
 public:
  Costs(int rank, int size, Trace trace) : rank_(rank), size_(size), trace_(std::move(trace)) {
    for (const auto& ready : std::ranges::find_if(trace_.passes, &TracePass::sync)->ready) {
      if (std::ranges::count(order_, ready.parameter) == 0) order_.push_back(ready.parameter);
    }
    for (Parameter& parameter : trace_.parameters) parameter.hooks = 1;
  }

  bool run() {
    if (rank_ == 0) fmt::print("NCCL {}, {} ranks, {}\n", nccl::loaded_version(), size_, trace_.name);
    measure_wake_up();
    for (const DType dtype : {DType::f32, DType::bf16}) measure_default(dtype);
    measure_packed("sharded", DType::f32, {.sharded = true}, 3);
    measure_packed("a bf16 wire", DType::f32, {.wire_dtype = DType::bf16}, 3);
    measure_packed("f16", DType::f16, {}, 4);
    measure_reduce_scatter();
    return all_met_;
  }

 private:
  [[nodiscard]] Counts counts() const { return sim::counts(device_.index()); }
  [[nodiscard]] ProcessGroup make_group() const { return make_nccl_group(MPI_COMM_WORLD, {.device = device_.index()}); }

  void show(const std::string& what, double value, std::string_view unit, double most) {
    all_met_ = all_met_ && value <= most;
    if (rank_ == 0)
      fmt::print("{}: {:.4g}{}, at most {:g}{}\n", what, value, unit, most, value <= most ? "" : ", MISSED");
  }

  Reducer settled_reducer(const ProcessGroup& group, DType dtype, ReducerOptions options) {
    for (Parameter& parameter : trace_.parameters) parameter.dtype = dtype;
    options.find_unused_parameters = trace_.find_unused_parameters;
    options.small_last_bucket = false;
    Reducer reducer(group, trace_.parameters, options);
    for (int i = 0; i < 2; ++i) step(reducer).synchronize();
    return reducer;
  }

  Step step(Reducer& reducer) const {
    reducer.begin();
    for (const ParameterId id : order_) reducer.mark_ready(id);
    return reducer.finish();
  }

  /// Rank 0 makes `launches` while the stream is held and the other ranks sleep. They follow afterwards.
  template <class Launches>
  void alone_first(Stream held, Launches launches) {
    quiet_barrier();
    const Gate gate(held);
    if (rank_ == 0) launches();
    quiet_barrier();
    if (rank_ != 0) launches();
  }

  void time_hooks(Reducer& reducer, std::vector<double>& times_us) {
    reducer.begin();
    alone_first(current_stream(device_), [&] {
      for (const ParameterId id : order_) {
        const std::uint64_t before = counts().nccl_launches;
        const auto start = Clock::now();
        reducer.mark_ready(id);
        const double took_us = microseconds_since(start);
        if (counts().nccl_launches == before + 1) times_us.push_back(took_us);
      }
    });
    reducer.finish().synchronize();
  }

  void time_calls(const Bare& bare, const std::vector<Buffer>& buckets, std::vector<double>& times_us) {
    alone_first(bare.stream(), [&] {
      for (const Buffer& bucket : buckets) {
        const auto start = Clock::now();
        bare.allreduce(bucket);
        times_us.push_back(microseconds_since(start));
      }
    });
    machine_.wait(bare.stream());
  }

  /// Each of the plan's buckets as one range of the arena.
  [[nodiscard]] std::vector<Buffer> buckets_of(const Reducer& reducer, DType dtype) const {
    std::vector<Buffer> buckets;
    std::size_t offset = 0;
    for (const Bucket& bucket : reducer.plan().buckets) {
      std::size_t count = 0;
      for (const ParameterId id : bucket.parameters) count += element_count(trace_.parameters[id]);
      buckets.push_back(part(reducer.arena().as(dtype), std::exchange(offset, offset + count), count));
    }
    return buckets;
  }

  void measure_default(DType dtype) {
    const std::string name(name_of(dtype));
    const Counts at_first = counts();
    Reducer reducer = settled_reducer(make_group(), dtype, {});
    const Counts settled = counts();
    const std::vector<Buffer> buckets = buckets_of(reducer, dtype);
    const Bare bare(rank_, size_);
    for (const Buffer& bucket : buckets) bare.allreduce(bucket);
    machine_.wait(bare.stream());

    const auto ours = static_cast<double>(settled.device_bytes + settled.nccl_device_bytes - at_first.device_bytes -
                                          at_first.nccl_device_bytes - reducer.arena().size_bytes());
    const auto show_memory = [&](std::string_view what) {
      const auto theirs = static_cast<double>(counts().nccl_device_bytes - settled.nccl_device_bytes);
      show(fmt::format("{}: device memory beyond the gradients and the {:.0f} MiB of a bare communicator {}", name,
                       theirs / kMiB, what),
           (ours - theirs) / kMiB, " MiB", 16);
    };
    show_memory("that has reduced only the buckets");
    // NCCL may connect another algorithm for a small message, such as the token or a loss.
    bare.allreduce(part(buckets[0], 0, 8 / size_of(dtype)));
    machine_.wait(bare.stream());
    show_memory("that has reduced 8 bytes too");

    const std::uint64_t before = counts().nccl_launches;
    step(reducer).synchronize();
    show(fmt::format("{}: NCCL kernels in a step of {} buckets", name, buckets.size()),
         static_cast<double>(counts().nccl_launches - before), "",
         static_cast<double>(buckets.size() + (trace_.find_unused_parameters ? 2 : 1)));

    std::vector<double> hooks_us;
    std::vector<double> calls_us;
    for (int i = 0; i < kTimedSteps; ++i) {
      time_hooks(reducer, hooks_us);
      time_calls(bare, buckets, calls_us);
    }
    const double hook_us = quantile(hooks_us, 0.5);
    const double call_us = quantile(calls_us, 0.5);
    show(fmt::format("{}: a hook that launches takes {:.1f} us and ncclAllReduce {:.1f}; the difference", name, hook_us,
                     call_us),
         rank_ == 0 ? hook_us - call_us : 0, " us", 5);
  }

  void measure_packed(const std::string& name, DType dtype, const ReducerOptions& options, double most) {
    const Counts at_first = counts();
    Reducer reducer = settled_reducer(make_group(), dtype, options);
    const Counts before = counts();
    step(reducer).synchronize();
    const Counts after = counts();
    // The token takes one kernel of NCCL's and three of ours.
    const std::uint64_t nccl_kernels = after.nccl_launches - before.nccl_launches - 1;
    const std::uint64_t own_kernels = after.kernel_launches - before.kernel_launches - 3;
    const std::size_t buckets = reducer.plan().buckets.size();
    show(fmt::format("{}: {} buckets take {} of NCCL's kernels and {} of ours; for each", name, buckets, nccl_kernels,
                     own_kernels),
         static_cast<double>(nccl_kernels + own_kernels) / static_cast<double>(buckets), "", most);
    show(name + ": our device memory beyond the gradients",
         static_cast<double>(after.device_bytes - at_first.device_bytes - reducer.arena().size_bytes()) / kMiB, " MiB",
         64);
  }

  void measure_reduce_scatter() {
    const ProcessGroup group = make_group();
    const auto ranks = static_cast<std::size_t>(size_);
    const Allocation output = group.allocate((std::size_t{256} << 20) / ranks / 256 * 256);
    const Allocation input = group.allocate(output.size_bytes() * ranks);
    group.reduce_scatter(input.as(DType::f32), output.as(DType::f32)).synchronize();
    const Counts before = counts();
    group.reduce_scatter(input.as(DType::f32), output.as(DType::f32), {.op = ReduceOp::mean}).synchronize();
    const Counts after = counts();
    // The comparison and the token each take one kernel of NCCL's and two of ours.
    show("reduce_scatter with a mean, of 256 MiB: kernels beside the checks' 6",
         static_cast<double>(after.nccl_launches + after.kernel_launches - before.nccl_launches -
                             before.kernel_launches - 6),
         "", 2);
    show("the same: device memory beyond a sum's",
         static_cast<double>(after.device_bytes + after.nccl_device_bytes - before.device_bytes -
                             before.nccl_device_bytes) /
             kMiB,
         " MiB", 0);
  }

  /// How much later `synchronize` returns than a thread that spins sees the end, after a wait of 20 ms.
  void measure_wake_up() {
    const std::optional<ProcessGroup> alone = make_group().split(rank_ == 0 ? 0 : -1);
    std::vector<double> late_us;
    for (int i = 0; alone && i < 100; ++i) {
      const Buffer data = machine_.buffer({1});
      Gate gate(current_stream(device_));
      const Work work = alone->allreduce(data);
      Clock::time_point ended;
      std::thread spinner([&] {
        std::this_thread::sleep_for(20ms);
        gate.open();
        while (!work.done()) std::this_thread::yield();
        ended = Clock::now();
      });
      work.synchronize();
      const auto woke = Clock::now();
      spinner.join();
      late_us.push_back(std::chrono::duration<double, std::micro>(woke - ended).count());
    }
    if (alone) {
      show(fmt::format("a waiting host wakes {:.1f} us late at the median; at the 90th percentile",
                       quantile(late_us, 0.5)),
           quantile(late_us, 0.9), " us", 50);
    }
    quiet_barrier();
  }

  int rank_;
  int size_;
  Trace trace_;
  Device device_ = Device::cuda(rank_ % sim::kDevices);
  Machine machine_{device_};
  /// The hooks of the trace's first synchronised pass.
  std::vector<ParameterId> order_;
  bool all_met_ = true;
};

}  // namespace
}  // namespace gradsync::test

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: mpirun -n RANKS nccl-costs TRACE");
  int level = 0;
  int rank = 0;
  int size = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const bool all_met = gradsync::test::Costs(rank, size, gradsync::read_trace({argv[1]})).run();
  MPI_Finalize();
  return all_met ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
