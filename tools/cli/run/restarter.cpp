#include "tools/cli/run/restarter.hpp"

#include <fmt/core.h>

#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {

Restarter::Restarter(const HostJob& job, std::vector<Process> ranks, int restarts, int spares)
    : job_(job), restarts_left_(restarts) {
  Process spare = ranks.back();
  spare.reads_input = false;
  spare.variables["GRADSYNC_SPARE"] = "1";
  for (Process& rank : ranks) {
    rank.variables["GRADSYNC_SPARE"] = std::nullopt;
    add(std::move(rank));
  }
  for (int count = 0; count < spares; ++count) {
    spare.variables["LOCAL_RANK"] = std::to_string(processes_.size());
    add(spare);
  }
}

void Restarter::add(Process process) {
  process.variables["GRADSYNC_PROCESS_TAG"] = tag_of(processes_.size());
  processes_.push_back(std::move(process));
  ++alive_;
}

std::string Restarter::tag_of(std::size_t index) const { return fmt::format("{}.{}", job_.layout().host_index, index); }

std::string Restarter::name_of(int index) const {
  const auto& variables = processes_.at(static_cast<std::size_t>(index)).variables;
  return variables.at("GRADSYNC_SPARE") ? "a spare" : "rank " + variables.at("RANK").value_or("");
}

void Restarter::refresh() try {
  if (!watcher_) watcher_.emplace(job_.store());
  status_ = watcher_->status();
  for (const std::string& tag : status_.evicted) {
    for (std::size_t index = 0; index < processes_.size(); ++index) {
      if (tag_of(index) == tag) evicted_at_.try_emplace(static_cast<int>(index), Clock::now());
    }
  }
} catch (const Error&) {
  // The first host's launcher may not have started yet, or the network may be down for a while.
  watcher_.reset();
}

bool Restarter::can_go_on(const std::string& event) try {
  const bool is_running = status_.state == ElasticStatus::State::running;
  if (!watcher_ || !is_running) return watcher_ && alive_ >= job_.layout().ranks_per_host;
  // Other hosts may have spares. A host with no process left has failed, whatever becomes of the job.
  if (job_.layout().hosts > 1) return alive_ > 0;
  if (alive_ >= status_.min_size) return true;
  watcher_->stop(event + ", and no restart is left");
  return false;
} catch (const Error&) {
  return false;
}

Remedy Restarter::remedy(const ProcessFailure& failure) {
  using State = ElasticStatus::State;
  refresh();
  --alive_;
  const auto index = static_cast<std::size_t>(failure.index);
  const bool was_evicted = evicted_at_.contains(failure.index);
  const std::string event = fmt::format("{}{} {}", name_of(failure.index),
                                        was_evicted ? ", which the job has gone on without," : "", describe(failure));
  if (status_.state == State::finished) {
    // The reporter may have been saving the result.
    if (tag_of(index) == status_.reporter || (failure.signal == 0 && !was_evicted)) return {};
    print_diagnostic(event + " after the last step");
    return {.goes_on = true};
  }
  // An error before the first step, such as a wrong argument, would come again.
  if (status_.state == State::stopped || (status_.state == State::not_started && failure.signal == 0)) return {};
  if (restarts_left_ > 0) {
    --restarts_left_;
    print_diagnostic(fmt::format("{}, and is started again; restarts left: {}", event, restarts_left_));
    add(processes_[index]);
    return {.goes_on = true, .successor = processes_.back()};
  }
  if (!can_go_on(event)) return {};
  print_diagnostic(event + ", and no restart is left");
  return {.goes_on = true};
}

std::vector<int> Restarter::unwanted() {
  constexpr std::chrono::seconds kTimeToExit{1};
  refresh();
  std::vector<int> indices;
  for (const auto& [index, since] : evicted_at_) {
    if (Clock::now() > since + kTimeToExit) indices.push_back(index);
  }
  return indices;
}

}  // namespace gradsync::cli
