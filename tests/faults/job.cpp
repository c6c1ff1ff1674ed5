// One rank of a small training job in which one rank, the victim, suffers one fault. tests/faults/campaign.py starts
// the ranks, and checks the report that each one writes to the job's folder.
#include <fmt/core.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include <gradsync/init.hpp>
#include <gradsync/reducer.hpp>
#if GRADSYNC_HAS_MPI
#include <gradsync/mpi.hpp>
#endif

#include "tests/support/machine.hpp"
#include "tests/support/optimizer.hpp"
#ifdef GRADSYNC_SIMULATED
#include "tests/sim/sim.hpp"
#endif

namespace gradsync::test {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr int kSteps = 4;
constexpr ParameterId kParameters = 3;
constexpr std::int64_t kCount = 20'000;

struct Scenario {
  /// One of the backends of campaign.py.
  std::string backend;
  int ranks = 0;
  int victim = 0;
  std::string fault;
  std::string phase;
  /// The step and the hook at which the fault is injected, for the phases that lie within a step.
  int step = 0;
  ParameterId hook = 0;
  /// The delay before a signal is sent, during which the victim keeps running.
  int delay_us = 0;
  int timeout_ms = 0;
  /// How long each call to the store takes.
  int store_delay_ms = 0;
  std::string folder;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scenario, backend, ranks, victim, fault, phase, step, hook, delay_us, timeout_ms,
                                   store_delay_ms, folder)

struct Report {
  int steps = 0;
  int wrong_steps = 0;
  std::string error;
  std::vector<int> culprits;
  /// Whether, after the error, a later call threw the same error and the weights could still be read.
  bool ended_well = true;
  /// Whether the optimiser, which never synchronises with the host, ended with the weights of a complete step.
  bool whole_weights = true;
  double seconds = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, steps, wrong_steps, error, culprits, ended_well, whole_weights, seconds)

class Rank {
 public:
  Rank(Scenario scenario, int rank) : scenario_(std::move(scenario)), rank_(rank) {}

  Report run() {
    const auto start = Clock::now();
    try {
      train();
    } catch (const GroupError& error) {
      report_.error = error.what();
      report_.culprits = error.culprits();
    } catch (const std::bad_alloc&) {
      report_.error = "thrown on purpose";
    }
    report_.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    return report_;
  }

 private:
  /// Injects the fault if this rank is the victim and has reached the scenario's phase. Returns true if the victim must
  /// now leave the job as if it had finished.
  bool inject_fault(std::string_view phase, bool now = true) const {
    if (rank_ != scenario_.victim || phase != scenario_.phase || !now) return false;
    const std::string& fault = scenario_.fault;
    if (fault == "killed" || fault == "stopped") {
      std::thread signal([number = fault == "killed" ? SIGKILL : SIGSTOP, delay = scenario_.delay_us] {
        std::this_thread::sleep_for(std::chrono::microseconds(delay));
        kill(getpid(), number);
      });
      scenario_.delay_us == 0 ? signal.join() : signal.detach();
    }
    if (fault == "slow") std::this_thread::sleep_for(milliseconds(scenario_.timeout_ms / 2));
    if (fault == "job suspended") {
      // This file tells campaign.py to stop all ranks, while the others are waiting for this one.
      std::ofstream(scenario_.folder + "/suspend").flush();
      std::this_thread::sleep_for(milliseconds(scenario_.timeout_ms / 4));
    }
    if (fault == "exiting") exit_with_the_group_alive();
    if (fault == "asleep") std::this_thread::sleep_for(std::chrono::hours(1));
    if (fault == "throwing") throw std::bad_alloc();
#ifdef GRADSYNC_SIMULATED
    if (fault == "NCCL rejection") sim::inject(rank_, sim::Fault::rejection);
    if (fault == "NCCL error") sim::inject(rank_, sim::Fault::async_error);
    if (fault == "NCCL silence") sim::inject(rank_, sim::Fault::silence);
#endif
    return fault == "leaving";
  }

  [[noreturn]] void exit_with_the_group_alive() const {
#if GRADSYNC_HAS_MPI
    if (scenario_.backend == "mpi") MPI_Finalize();
#endif
    std::exit(0);
  }

  [[nodiscard]] ProcessGroup make_group() const {
    const milliseconds timeout(scenario_.timeout_ms);
    const int gpu = rank_ % std::max(device_count(), 1);
    if (scenario_.backend.ends_with("-hosts")) setenv("GRADSYNC_HOST_ID", std::to_string(rank_ % 2).c_str(), 1);
#if GRADSYNC_HAS_MPI
    if (scenario_.backend.starts_with("mpi")) return make_mpi_group(MPI_COMM_WORLD, {.timeout = timeout});
#endif
    if (scenario_.backend != "nccl")
      return init(
          {.device = scenario_.backend == "nccl-init" ? Device::cuda(gpu) : Device::host(), .timeout = timeout});
    const Store files = directory_store(scenario_.folder + "/store");
    const auto delay = [length = milliseconds(scenario_.store_delay_ms)] { std::this_thread::sleep_for(length); };
    const Store store{[=](const std::string& key, const std::string& value) { delay(), files.set(key, value); },
                      [=](const std::string& key) { return delay(), files.get(key); }};
    return make_nccl_group(store, rank_, scenario_.ranks, {.device = gpu, .timeout = timeout});
  }

  void train() {
    if (inject_fault("start-up")) return;
    const ProcessGroup group = make_group();
    Machine machine(group.device());
    const Buffer weights = machine.buffer({1, 2, 3});
    if (inject_fault("construction")) return;
    Reducer reducer(group, std::vector<Parameter>(kParameters, {.shape = {kCount}}),
                    {.op = ReduceOp::sum, .first_bucket_bytes = 1, .bucket_bytes = 1});
    Optimizer optimizer(reducer.gradient(0), reducer.skip_flag());
    try {
      for (int step = 0; step < kSteps; ++step) {
        const bool now = step == scenario_.step;
        if (inject_fault("between steps", now) || inject_fault("full queue", now)) return;
        if (now && scenario_.phase == "full queue") fill_launch_queue(group, machine);
        if (!run_step(reducer, optimizer, machine, step)) return;
      }
      check_weights(optimizer);
      inject_fault("shutdown");
    } catch (const GroupError& error) {
      check_weights(optimizer);
      report_.ended_well = machine.read(weights) == Values{1, 2, 3} && throws_again(group, error);
      throw;
    }
  }

  /// Issues more launches than CUDA's launch queue can hold.
  static void fill_launch_queue(const ProcessGroup& group, Machine& machine) {
    const Buffer buffer = machine.buffer({0});
    for (int i = 0; i < 200; ++i) group.allreduce(buffer).wait();
  }

  [[nodiscard]] double sum_in_step(int number) const {
    return scenario_.ranks * (scenario_.ranks + 1) * (number + 1) / 2.0;
  }

  /// The step that threw may still have completed on the device, so the weights may or may not include it.
  void check_weights(const Optimizer& optimizer) {
    Values gradients;
    for (int step = 0; step < report_.steps; ++step) gradients.push_back(sum_in_step(step));
    const Values weights = optimizer.weights();
    if (weights == Values(kCount, Optimizer::after(gradients))) return;
    gradients.push_back(sum_in_step(report_.steps));
    report_.whole_weights = weights == Values(kCount, Optimizer::after(gradients));
  }

  bool run_step(Reducer& reducer, Optimizer& optimizer, const Machine& machine, int number) {
    const auto buffer = [&](ParameterId id) {
      const Gradient gradient = reducer.gradient(id);
      return Buffer{gradient.data, gradient.count, gradient.dtype, gradient.device};
    };
    for (ParameterId id = 0; id < kParameters; ++id)
      machine.write(buffer(id), Values(kCount, (rank_ + 1.0) * (number + 1)));
    reducer.begin();
    for (ParameterId id = kParameters; id-- > 0;) {
      if (inject_fault("in a bucket", number == scenario_.step && id == scenario_.hook)) return false;
      reducer.mark_ready(id);
    }
    const Step step = reducer.finish();
    optimizer.step();
    step.synchronize();
    const Values expected(kCount, sum_in_step(number));
    for (ParameterId id = 0; id < kParameters; ++id)
      report_.wrong_steps += machine.read(buffer(id)) == expected ? 0 : 1;
    ++report_.steps;
    return true;
  }

  static bool throws_again(const ProcessGroup& group, const GroupError& first) {
    try {
      group.barrier();
    } catch (const GroupError& again) {
      return std::string_view(again.what()) == first.what();
    }
    return false;
  }

  Scenario scenario_;
  int rank_;
  Report report_;
};

}  // namespace gradsync::test

// The arguments are the scenario as JSON and, unless MPI gives it, the rank.
int main(int argc, char** argv) try {
  using namespace gradsync::test;
  const auto scenario = nlohmann::json::parse(argv[1]).get<Scenario>();
  int rank = argc > 2 ? std::stoi(argv[2]) : 0;
#if GRADSYNC_HAS_MPI
  if (int level = 0; scenario.backend.starts_with("mpi")) {
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  }
#endif
  const Report report = Rank(scenario, rank).run();
  std::ofstream(fmt::format("{}/report-{}", scenario.folder, rank)) << nlohmann::json(report) << '\n';
  // MPI_Finalize is not called, because it would wait for the victim. Returning from `main` tests that the static
  // destructors can run while abandoned threads are still alive.
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
