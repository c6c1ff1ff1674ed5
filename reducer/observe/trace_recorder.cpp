#include "reducer/observe/trace_recorder.hpp"

#include <fmt/chrono.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "reducer/files/limits.hpp"

namespace gradsync::detail {
namespace {

std::string header_line(const ParameterTable& table, const ReducerOptions& options) {
  using Ordered = nlohmann::ordered_json;
  const auto text_of = [](const Ordered& value) {
    return value.dump(-1, ' ', false, Ordered::error_handler_t::replace);
  };
  Ordered parameters = Ordered::array();
  std::unordered_set<std::string> taken;
  for (ParameterId id = 0; id < table.size(); ++id) {
    const Parameter& parameter = table[id];
    // A Reducer's names may be empty or equal, and a trace's may not.
    std::string name = parameter.name;
    while (name.empty() || !taken.insert(text_of(name)).second) name += fmt::format("#{}", id);
    parameters.push_back({{"name", name}, {"shape", parameter.shape}, {"dtype", name_of(parameter.dtype)}});
    // A trace has no `kUnknownHooks`. A count that is never reached does the same: the bucket waits for `finish`.
    const int hooks = parameter.hooks == kUnknownHooks ? std::numeric_limits<int>::max() : parameter.hooks;
    if (hooks != 1) parameters.back()["hooks"] = hooks;
    if (table.is_sparse(id)) parameters.back()["sparse_rows"] = parameter.sparse_rows;
  }
  return text_of({{"format", "gradsync-trace"},
                  {"version", table.any_sparse() ? 2 : 1},
                  {"source", "recorded by gradsync " GRADSYNC_VERSION},
                  {"numbering", "by-rank"},
                  {"find_unused_parameters", options.find_unused_parameters},
                  {"step_agreement", options.step_agreement},
                  {"parameters", parameters}}) +
         '\n';
}

/// The interval is clamped, because a hook on another stream may run before the pass's own stream reaches `begin`.
double interval_us(double from_us, double to_us) { return std::clamp(to_us - from_us, 0.0, limits::kMicroseconds); }

}  // namespace

std::string TraceRecorder::prepare_folder(const std::string& asked) {
  const char* variable = std::getenv("GRADSYNC_TRACES");
  std::string folder = asked.empty() && variable != nullptr ? variable : asked;
  if (folder.empty()) return folder;
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) throw FileError(fmt::format("{}: a trace cannot be recorded there: {}", folder, error.message()));
  return folder;
}

TraceRecorder::TraceRecorder(const Context& context, const ParameterTable& table, const ReducerOptions& options,
                             std::int64_t name_us)
    : context_(context),
      path_(fmt::format("{}/{:%Y%m%d-%H%M%S}-{:06}.rank-{}.jsonl", options.trace_folder,
                        fmt::gmtime(name_us / 1'000'000), name_us % 1'000'000, context.rank)),
      file_(path_, std::ios::app),
      stopwatch_(Stopwatch::on(context.device)) {
  context.log.info("recording a trace in {}", path_);
  write(header_line(table, options));
}

TraceRecorder::~TraceRecorder() {
  // The Reducer has waited for its last step, so the remaining timestamps arrive shortly.
  std::ignore =
      poll_until(Clock::now() + kGrace, [&] { return write_timed_entries() || context_.failure->happened(); });
}

void TraceRecorder::begin(const Pass& pass, Stream stream) {
  if (pass.captured) return cancel();
  recording_ = true;
  add({Entry::What::begin, pass.sync, 0, pass.weight}, stream);
}

void TraceRecorder::end_pass(Stream stream) {
  add({Entry::What::end_pass}, stream);
  if (recording_) write_timed_entries();
}

void TraceRecorder::cancel() {
  if (std::exchange(recording_, false) && stopwatch_) entries_.push_back({Entry::What::cancel});
}

void TraceRecorder::add(const Entry& entry, Stream stream) {
  if (!recording_ || !stopwatch_) return;
  try {
    stopwatch_->lap(stream);
    entries_.push_back(entry);
  } catch (const std::exception& error) {
    stop(error.what());
  }
}

bool TraceRecorder::write_timed_entries() {
  try {
    for (; stopwatch_ && !entries_.empty(); entries_.pop_front()) {
      const std::optional<double> at_us = entries_.front().what == Entry::What::cancel ? 0 : stopwatch_->take();
      if (!at_us) return false;
      apply(entries_.front(), *at_us);
    }
  } catch (const std::exception& error) {
    stop(error.what());
  }
  return true;
}

void TraceRecorder::apply(const Entry& entry, double at_us) {
  const auto out = std::back_inserter(window_);
  switch (entry.what) {
    case Entry::What::begin:
      sync_ = entry.flag;
      began_us_ = at_us;
      fmt::format_to(out, R"({{"step":{},"rank":{},"sync":{},)", passes_ + window_passes_++, context_.rank, sync_);
      if (entry.weight != 1) fmt::format_to(out, R"("weight":{},)", entry.weight);
      fmt::format_to(out, R"("forward_us":{:.1f},"ready":[)", interval_us(ended_us_.value_or(at_us), at_us));
      return;
    case Entry::What::hook:
      if (window_.back() != '[') window_ += ',';
      fmt::format_to(out, "[{},{:.1f}{}]", entry.id, interval_us(began_us_, at_us),
                     entry.rows ? fmt::format(",null,{}", entry.rows.value_or(0)) : "");
      return;
    case Entry::What::end_backward:
      fmt::format_to(out, "],\"backward_us\":{:.1f}{}}}\n", interval_us(began_us_, at_us),
                     entry.flag ? R"(,"abandon":true)" : "");
      return;
    case Entry::What::end_pass:
      ended_us_ = at_us;
      if (!sync_) return;
      passes_ += window_passes_;
      write(window_);
      [[fallthrough]];
    case Entry::What::cancel: window_.clear(); window_passes_ = 0;
  }
}

void TraceRecorder::write(const std::string& lines) {
  const auto ranks = static_cast<std::size_t>(context_.size);
  size_bytes_ += lines.size();
  if (size_bytes_ > limits::kTotalBytes / ranks || passes_ > limits::kPasses / ranks) {
    return stop("it has reached this rank's share of what a trace may hold");
  }
  if (!(file_ << lines << std::flush)) stop(std::generic_category().message(errno));
}

void TraceRecorder::stop(std::string_view cause) {
  context_.log.warn("{}: the recording has stopped: {}", path_, cause);
  stopwatch_.reset();
}

}  // namespace gradsync::detail
