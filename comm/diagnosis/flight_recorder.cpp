#include "comm/diagnosis/flight_recorder.hpp"

#include <fmt/core.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

namespace gradsync::detail {
namespace {

using Json = nlohmann::ordered_json;

Json to_json(const FlightRecorder::Record& record) {
  static constexpr std::array kStates{"issued", "started", "done"};
  const auto unless = [](bool absent, auto value) { return absent ? Json() : Json(value); };
  const auto since_epoch = std::chrono::duration_cast<std::chrono::microseconds>(record.issued_at.time_since_epoch());
  return {{"lane", record.lane},
          {"sequence", unless(record.sequence == 0, record.sequence)},
          {"step", unless(record.label.step < 0, record.label.step)},
          {"purpose", record.label.text()},
          {"operation", record.signature.text()},
          {"state", kStates.at(static_cast<std::size_t>(record.state))},
          {"issued_unix_us", since_epoch.count()}};
}

}  // namespace

FlightRecorder::Scope::Scope(FlightRecorder& recorder, int lane, Label label, bool collective)
    : recorder_(recorder), label_(recorder.note(lane, label, Signature::of(label.what), collective)) {
  recorder_.advance(label_, State::started);
}

FlightRecorder::Scope::~Scope() { recorder_.advance(label_, State::done); }

FlightRecorder::FlightRecorder() : file_id_(std::random_device()()) {}

int FlightRecorder::open_lane() {
  const std::lock_guard lock(mutex_);
  lanes_[lanes_opened_] = 0;
  return lanes_opened_++;
}

void FlightRecorder::close_lane(int lane) {
  const std::lock_guard lock(mutex_);
  lanes_.erase(lane);
}

void FlightRecorder::report_progress(int lane, std::function<Progress()> progress) {
  const std::lock_guard lock(progress_mutex_);
  progress_.erase(lane);
  if (progress) progress_.emplace(lane, std::move(progress));
}

Label FlightRecorder::note(int lane, Label label, const Signature& signature, bool collective) {
  const std::lock_guard lock(mutex_);
  label.record = next_++;
  at(label.record) = {label,     lane,          collective ? ++lanes_[lane] : 0,
                      signature, State::issued, std::chrono::system_clock::now()};
  return label;
}

void FlightRecorder::advance(const Label& label, State state) {
  const std::lock_guard lock(mutex_);
  if (label.record >= oldest()) at(label.record).state = std::max(at(label.record).state, state);
}

std::optional<FlightRecorder::Record> FlightRecorder::find(const Label& label) {
  const std::lock_guard lock(mutex_);
  if (label.record != 0) return label.record >= oldest() ? std::optional(at(label.record)) : std::nullopt;
  for (std::uint64_t number = next_; number-- > oldest();) {
    if (at(number).state != State::done) return at(number);
  }
  return std::nullopt;
}

const FlightRecorder::Record* FlightRecorder::oldest_unfinished_locked() {
  unfinished_ = std::max(unfinished_, oldest());
  while (unfinished_ < next_ && at(unfinished_).state == State::done) ++unfinished_;
  return unfinished_ < next_ ? &at(unfinished_) : nullptr;
}

std::optional<FlightRecorder::Record> FlightRecorder::oldest_unfinished() {
  const std::lock_guard lock(mutex_);
  const Record* record = oldest_unfinished_locked();
  return record == nullptr ? std::nullopt : std::optional(*record);
}

std::vector<LaneStatus::Collective> FlightRecorder::nearby(int lane) {
  constexpr std::uint64_t kBefore = 8;
  constexpr std::uint64_t kAfter = 3;
  std::vector<const Record*> own;
  std::uint64_t middle = lanes_[lane];
  for (std::uint64_t number = oldest(); number < next_; ++number) {
    const Record& record = at(number);
    if (record.lane != lane || record.sequence == 0) continue;
    own.push_back(&record);
    if (record.state != State::done) middle = std::min(middle, record.sequence);
  }
  std::vector<LaneStatus::Collective> found;
  for (const Record* record : own) {
    if (record->sequence + kBefore < middle || record->sequence > middle + kAfter) continue;
    found.push_back(
        {record->sequence, record->signature.digest, record->signature.text(), record->state != State::issued});
  }
  return found;
}

Status FlightRecorder::status() {
  Status status;
  {
    const std::lock_guard lock(mutex_);
    status.lanes_opened = lanes_opened_;
    for (const auto& [lane, issued] : lanes_) status.lanes[lane] = {issued, nearby(lane)};
    if (const Record* record = oldest_unfinished_locked()) {
      const Label& label = record->label;
      status.busy_with = label.step < 0 ? record->signature.text() : label.text_with_step();
    }
  }
  const std::lock_guard lock(progress_mutex_);
  for (const auto& [lane, progress] : progress_) status.lanes[lane].progress = progress();
  return status;
}

std::filesystem::path FlightRecorder::write(const std::filesystem::path& folder, int rank, int size,
                                            const Failure& failure) {
  Json document{
      {"format", "gradsync-flight-record"}, {"version", 1}, {"rank", rank}, {"ranks", size}, {"error", nullptr},
      {"operations", Json::array()}};
  if (failure.happened())
    document["error"] = {{"message", failure.report().message}, {"culprits", failure.report().culprits}};
  {
    const std::lock_guard lock(mutex_);
    for (std::uint64_t number = oldest(); number < next_; ++number)
      document["operations"].push_back(to_json(at(number)));
  }
  std::filesystem::path path = folder / fmt::format("rank-{}.{:08x}.json", rank, file_id_);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) {
    std::ofstream file(path);
    file << document.dump(1, ' ', false, Json::error_handler_t::replace) << '\n';
    file.close();
    if (!file) error.assign(errno, std::generic_category());
  }
  if (error) throw FileError(fmt::format("{}: {}", path.string(), error.message()));
  return path;
}

}  // namespace gradsync::detail
