// One process of a small elastic job that suffers faults. tests/elastic/recovery_campaign.py starts the processes, and
// checks the events that they append to one file in the job's folder.
#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include <gradsync/elastic.hpp>

#include "tests/support/machine.hpp"
#ifdef GRADSYNC_SIMULATED
#include "tests/sim/sim.hpp"
#endif

namespace gradsync::test {

using namespace std::chrono_literals;
using nlohmann::json;

/// Strikes the `victims` at once, in the first step from `step` on in which the job is whole.
struct Incident {
  std::string fault;
  std::string phase;
  std::int64_t step = 0;
  std::vector<int> victims;
  /// The delay before a signal is sent, during which the victim keeps running.
  int delay_us = 0;
  /// The phase of the recovery in which the same fault strikes one more process, if any.
  std::string sequel;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Incident, fault, phase, step, victims, delay_us, sequel)

struct JobScenario {
  int ranks = 0;
  bool on_gpu = false;
  bool shrinks = false;
  std::int64_t steps = 0;
  int timeout_ms = 0;
  std::vector<Incident> incidents;
  std::string folder;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobScenario, ranks, on_gpu, shrinks, steps, timeout_ms, incidents, folder)

using Floats = std::vector<float>;
constexpr std::array<std::size_t, 3> kCounts{7, 6000, 993};
constexpr std::size_t kWeights = kCounts[0] + kCounts[1] + kCounts[2];

/// Every input of a step shows in all later weights: the batch, the weights, the momenta and the forward state.
Floats gradient_of(const Floats& weights, std::int64_t batch, std::int64_t forwards) {
  Floats gradient(kWeights);
  for (std::size_t i = 0; i < kWeights; ++i) {
    const auto mixed = static_cast<std::size_t>((31 * batch) + (3 * forwards)) + (7 * i);
    gradient[i] = (0.01F * weights[i]) + (static_cast<float>(mixed % 101) / 97);
  }
  return gradient;
}

void descend(Floats& weights, Floats& momenta, const Floats& gradient) {
  for (std::size_t i = 0; i < kWeights; ++i) {
    momenta[i] = (0.9F * momenta[i]) + gradient[i];
    weights[i] -= 0.01F * momenta[i];
  }
}

std::string bytes_of(const Floats& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}
std::size_t hash_of(const Floats& weights) { return std::hash<std::string>()(bytes_of(weights)); }

/// Trains in one process, as a job would that has these world sizes in its steps.
std::size_t replay(const std::vector<int>& sizes) {
  Floats weights(kWeights, 1);
  Floats momenta(kWeights);
  std::int64_t batch = 0;
  std::int64_t forwards = 0;
  for (const int size : sizes) {
    Floats sum = gradient_of(weights, batch++, ++forwards);
    for (int rank = 1; rank < size; ++rank)
      std::ranges::transform(sum, gradient_of(weights, batch++, forwards), sum.begin(), std::plus());
    for (float& value : sum) value /= static_cast<float>(size);
    descend(weights, momenta, sum);
  }
  return hash_of(weights);
}

class Process {
 public:
  explicit Process(JobScenario scenario)
      : scenario_(std::move(scenario)),
        events_(open((scenario_.folder + "/events").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600)) {}

  void log(const char* what, json event) const {
    event.update({{"what", what}, {"process", id_}, {"slot", slot_}});
    event["seconds"] = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    const std::string line = event.dump() + '\n';
    if (write(events_, line.data(), line.size()) < 0) std::abort();
  }

  void train() {
    strike_in("start-up", {.rank = slot_, .size = scenario_.ranks});
    const Device device = scenario_.on_gpu ? Device::cuda(slot_ % device_count()) : Device::host();
    Machine machine(device);
    ElasticJob job({.init = {.device = device, .timeout = std::chrono::milliseconds(scenario_.timeout_ms)},
                    .recovery = scenario_.shrinks ? Recovery::shrink : Recovery::replace,
                    .replacement_timeout = 1h});
    std::vector<Parameter> parameters;
    parameters.reserve(kCounts.size());
    for (const std::size_t count : kCounts) parameters.push_back({.shape = {static_cast<std::int64_t>(count)}});
    Reducer reducer(job.group(), parameters,
                    {.deterministic = true, .first_bucket_bytes = 1, .bucket_bytes = 1, .compute_norm = true});
    // These addresses must stay valid in every group.
    for (ParameterId id = 0; id < kCounts.size(); ++id)
      gradients_.push_back({reducer.gradient(id).data, kCounts.at(id), DType::f32, device});
    weights_ = machine.buffer(Values(kWeights, 1));
    forwards_ = machine.buffer({0});
    job.keep(reducer);
    job.keep(weights_);
    job.keep_forward_state(forwards_);
    job.keep(StateCallbacks{[&] { return strike_again_in("saving"), bytes_of(momenta_); },
                            [&](const std::string& saved) {
                              std::memcpy(momenta_.data(), saved.data(), saved.size() / 2);
                              strike_again_in("loading");
                              std::memcpy(momenta_.data(), saved.data(), saved.size());
                            }});
    std::optional<Step> step;
    const bool reports = job.run(
        scenario_.steps, [&](const Turn& turn) { step = compute(turn, reducer, machine); },
        [&](const Turn& turn) { update(turn, step.value(), machine); });
    log("end", {{"reports", reports}, {"hash", hash_of(read(machine, weights_))}});
  }

 private:
  static Floats read(const Machine& machine, const Buffer& buffer) {
    const Values values = machine.read(buffer);
    return {values.begin(), values.end()};
  }

  Step compute(const Turn& turn, Reducer& reducer, const Machine& machine) try {
    log("begin", {{"epoch", turn.epoch}, {"step", turn.step}});
    if (std::exchange(last_turn_, turn).epoch != turn.epoch) log_resources();
    // This gives a process that has been started again the time to join.
    if (turn.size < scenario_.ranks) std::this_thread::sleep_for(30ms);
    strike_in("between steps", turn);
    const double forwards = machine.read(forwards_)[0] + 1;
    machine.write(forwards_, {forwards});
    const Floats gradient = gradient_of(read(machine, weights_), turn.batch, static_cast<std::int64_t>(forwards));
    auto from = gradient.begin();
    for (const Buffer& buffer : gradients_) {
      const auto begin = std::exchange(from, from + static_cast<std::ptrdiff_t>(buffer.count));
      machine.write(buffer, {begin, from});
    }
    reducer.begin();
    for (ParameterId id = kCounts.size(); id-- > 0;) {
      if (id == 0) strike_in("in a bucket", turn);
      reducer.mark_ready(id);
    }
    return reducer.finish();
  } catch (const GroupError&) {
    strike_again_in("recovery");
    throw;
  }

  void update(const Turn& turn, const Step& step, const Machine& machine) try {
    Floats gradient;
    for (const Buffer& buffer : gradients_) std::ranges::copy(read(machine, buffer), std::back_inserter(gradient));
    Floats weights = read(machine, weights_);
    descend(weights, momenta_, gradient);
    strike_in("optimiser", turn);
    if (!step.norm().finite || !step.used(0)) throw std::logic_error("the step's result is wrong");
    machine.write(weights_, {weights.begin(), weights.end()});
    log("done", {{"epoch", turn.epoch}, {"step", turn.step}, {"size", turn.size}, {"hash", hash_of(weights)}});
  } catch (const GroupError& error) {
    throw std::logic_error(fmt::format("a failure has interrupted the update: {}", error.what()));
  }

  void log_resources() const {
    const auto count = [](const char* folder) {
      return std::ranges::distance(std::filesystem::directory_iterator(folder));
    };
    std::array<long, 2> pages{};
    std::ifstream("/proc/self/statm") >> pages[0] >> pages[1];
    log("resources", {{"descriptors", count("/proc/self/fd")},
                      {"threads", count("/proc/self/task")},
                      {"resident_kib", pages[1] * sysconf(_SC_PAGESIZE) / 1024}});
  }

  /// Returns true in the first process that asks.
  [[nodiscard]] bool claim(const std::string& name) const {
    return std::filesystem::create_directory(scenario_.folder + "/" + name);
  }

  void strike_in(std::string_view phase, const Turn& turn) const {
    constexpr std::int64_t kLatestSteps = 8;
    for (const Incident& incident : scenario_.incidents) {
      const bool is_due = turn.step >= incident.step && turn.step < incident.step + kLatestSteps;
      if (!is_due || phase != incident.phase || turn.size < scenario_.ranks) continue;
      if (std::ranges::count(incident.victims, turn.rank) == 0) continue;
      std::ignore = claim(std::to_string(incident.step));
      if (claim(fmt::format("{}-{}", incident.step, turn.rank))) strike(incident, phase);
    }
  }

  /// A newcomer does not know how far the job is, so it goes by the last incident that has happened.
  void strike_again_in(std::string_view phase) const {
    // NOLINTNEXTLINE(modernize-use-ranges): it searches backwards
    const auto last = std::find_if(scenario_.incidents.rbegin(), scenario_.incidents.rend(), [&](const Incident& one) {
      return std::filesystem::exists(fmt::format("{}/{}", scenario_.folder, one.step));
    });
    if (last != scenario_.incidents.rend() && phase == last->sequel && claim(fmt::format("{}-sequel", last->step)))
      strike(*last, phase);
  }

  void strike(const Incident& incident, std::string_view phase) const {
    const std::string& fault = incident.fault;
    // Starting up and recovering take longer than a step.
    const std::chrono::microseconds delay(incident.delay_us * (phase == "start-up" || phase == "recovery" ? 20 : 1));
    const auto happen = [this, fault, delay, phase] {
      std::this_thread::sleep_for(delay);
      log("fault", {{"fault", fault}, {"phase", phase}});
      if (fault == "killed" || fault == "stopped") kill(getpid(), fault == "killed" ? SIGKILL : SIGSTOP);
    };
    if (delay > 0s && (fault == "killed" || fault == "stopped")) return std::thread(happen).detach();
    happen();
    if (fault == "throwing") throw std::runtime_error("thrown on purpose");
    // recovery_campaign.py cuts the link once it has read the event.
    if (fault == "cut off") std::this_thread::sleep_for(50ms);
#ifdef GRADSYNC_SIMULATED
    if (fault == "NCCL error") sim::inject(last_turn_.rank, sim::Fault::async_error);
#endif
  }

  JobScenario scenario_;
  int events_;
  /// The launcher's number for this process, which its successors have too.
  int slot_ = launch().local_rank.value_or(0);
  /// A process id alone may be used again.
  std::string id_ = fmt::format("{}@{}", getpid(), std::chrono::steady_clock::now().time_since_epoch().count());
  Turn last_turn_;
  std::vector<Buffer> gradients_;
  Buffer weights_;
  Buffer forwards_;
  Floats momenta_ = Floats(kWeights);
};

}  // namespace gradsync::test

// The argument is a scenario as JSON, or else a list of world sizes to replay.
int main(int /*argc*/, char** argv) try {
  using namespace gradsync::test;
  const json given = json::parse(argv[1]);
  if (given.is_array()) {
    fmt::print("{}\n", replay(given));
    return 0;
  }
  // A thread that sends a signal late may still use it as the process exits.
  static auto* const process = new Process(given);
  try {
    process->train();
  } catch (const std::exception& error) {
    process->log("error", {{"message", error.what()}});
    return 1;
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}
