#include "comm/health/flight_recorder.hpp"

#include <fmt/core.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>

namespace gradsync::detail {
namespace {

using OrderedJson = nlohmann::ordered_json;

OrderedJson to_json(const FlightRecorder::Record& record) {
  static constexpr std::array kStates{"issued", "started", "done"};
  const auto unless = [](bool absent, auto value) { return absent ? OrderedJson() : OrderedJson(value); };
  const auto since_epoch = std::chrono::duration_cast<std::chrono::microseconds>(record.issued_at.time_since_epoch());
  return {{"lane", record.comm_id},
          {"sequence", unless(record.sequence == 0, record.sequence)},
          {"step", unless(record.label.step < 0, record.label.step)},
          {"purpose", record.label.text()},
          {"operation", record.signature.text()},
          {"state", kStates.at(static_cast<std::size_t>(record.state))},
          {"issued_unix_us", since_epoch.count()}};
}

}  // namespace

std::shared_ptr<FlightRecorder> FlightRecorder::make(const FlightRecorder* parent) {
  auto made = std::make_shared<FlightRecorder>();
  if (parent != nullptr) made->related_ = parent->related_;
  Related& related = *made->related_;
  const std::lock_guard lock(related.mutex);
  std::erase_if(related.members, [](const auto& member) { return member.expired(); });
  related.members.push_back(made);
  return made;
}

int FlightRecorder::open_communicator() {
  const std::lock_guard lock(mutex_);
  communicators_[communicators_opened_] = 0;
  return communicators_opened_++;
}

void FlightRecorder::close_communicator(int comm_id) {
  const std::lock_guard lock(mutex_);
  constexpr std::size_t kMostClosedCommunicators = 16;
  closed_communicators_.insert(communicators_.extract(comm_id));
  // Forget the oldest Reducer's communicator, but never number 0, which is the group's own.
  if (closed_communicators_.size() > kMostClosedCommunicators)
    closed_communicators_.erase(closed_communicators_.upper_bound(0));
}

bool FlightRecorder::all_communicators_closed() {
  const std::lock_guard lock(mutex_);
  return communicators_.empty();
}

void FlightRecorder::report_progress(int comm_id, std::function<Progress()> progress) {
  const std::lock_guard lock(progress_mutex_);
  progress_.erase(comm_id);
  if (progress) progress_.emplace(comm_id, std::move(progress));
}

FlightRecorder::Record* FlightRecorder::at(std::uint64_t number) {
  if (number >= oldest()) return &ring_[number % kCapacity];
  const auto found = evicted_.find(number);
  return found == evicted_.end() ? nullptr : &found->second;
}

std::vector<const FlightRecorder::Record*> FlightRecorder::kept() {
  std::vector<const Record*> records;
  records.reserve(evicted_.size() + kCapacity);
  for (const auto& [number, record] : evicted_) records.push_back(&record);
  for (std::uint64_t number = oldest(); number < next_; ++number) records.push_back(at(number));
  return records;
}

Label FlightRecorder::note(int comm_id, Label label, const Signature& signature, bool collective, bool shared_order) {
  const std::lock_guard lock(mutex_);
  label.record = next_++;
  Record& slot = ring_[label.record % kCapacity];
  if (slot.label.record != 0 && slot.state != State::done) evicted_.emplace(slot.label.record, slot);
  // The slot keeps its list's memory, so that a steady stream of messages allocates nothing.
  std::vector<NumberedMessage> messages = std::move(slot.messages);
  messages.clear();
  slot = {label,     comm_id,       collective ? ++communicators_[comm_id] : 0,
          signature, State::issued, std::chrono::system_clock::now()};
  slot.messages = std::move(messages);
  if (collective && shared_order) slot.position = ++last_position_;
  const auto number = [&](Route route) {
    MessageCounts& counts = messages_[route.peer];
    slot.messages.push_back({route, ++(route.sends ? counts.sends : counts.receives)});
  };
  if (signature.kind == Kind::send || signature.kind == Kind::recv)
    number({signature.peer, signature.kind == Kind::send});
  std::ranges::for_each(signature.routes, number);
  return label;
}

void FlightRecorder::advance(const Label& label, State state) {
  const std::lock_guard lock(mutex_);
  if (Record* record = at(label.record)) record->state = std::max(record->state, state);
  if (state == State::done) evicted_.erase(label.record);
}

std::optional<FlightRecorder::Record> FlightRecorder::find(const Label& label) {
  const std::lock_guard lock(mutex_);
  const Record* found = at(label.record);
  if (label.record == 0) {
    for (const Record* record : kept()) found = record->state == State::done ? found : record;
  }
  return found == nullptr ? std::nullopt : std::optional(*found);
}

const FlightRecorder::Record* FlightRecorder::oldest_unfinished_locked() {
  if (!evicted_.empty()) return &evicted_.begin()->second;
  unfinished_ = std::max(unfinished_, oldest());
  while (unfinished_ < next_ && at(unfinished_)->state == State::done) ++unfinished_;
  return unfinished_ < next_ ? at(unfinished_) : nullptr;
}

std::optional<FlightRecorder::Record> FlightRecorder::oldest_unfinished() {
  const std::lock_guard lock(mutex_);
  const Record* record = oldest_unfinished_locked();
  return record == nullptr ? std::nullopt : std::optional(*record);
}

std::vector<CommunicatorStatus::Collective> FlightRecorder::nearby(int comm_id) {
  constexpr std::uint64_t kBefore = 8;
  constexpr std::uint64_t kAfter = 3;
  std::vector<const Record*> own = kept();
  std::erase_if(own, [&](const Record* record) { return record->comm_id != comm_id || record->sequence == 0; });
  std::uint64_t middle = communicators_[comm_id];
  for (const Record* record : own) {
    if (record->state != State::done) middle = std::min(middle, record->sequence);
  }
  std::vector<CommunicatorStatus::Collective> found;
  for (const Record* record : own) {
    if (record->sequence + kBefore < middle || record->sequence > middle + kAfter) continue;
    found.push_back(
        {record->sequence, record->signature.digest, record->signature.text(), record->state != State::issued});
  }
  return found;
}

// This looks far back, because buckets launched in different orders may finish, and fail only at the end of the step.
std::vector<LaunchEntry> FlightRecorder::launches() {
  constexpr std::uint64_t kBefore = 60;
  constexpr std::uint64_t kAfter = 3;
  std::vector<const Record*> own = kept();
  std::erase_if(own, [](const Record* record) { return record->position == 0; });
  const auto unfinished = std::ranges::find_if(own, [](const Record* record) { return record->state != State::done; });
  const std::uint64_t middle = unfinished == own.end() ? last_position_ : (*unfinished)->position;
  std::vector<LaunchEntry> found;
  for (const Record* record : own) {
    if (record->position + kBefore < middle || record->position > middle + kAfter) continue;
    found.push_back({record->position, record->comm_id, describe(*record)});
  }
  return found;
}

std::string FlightRecorder::describe(const Record& record) const {
  const Label& label = record.label;
  const std::string text = label.step < 0 ? record.signature.text() : label.text_with_step();
  return record.comm_id != 0 && communicators_opened_ > 2 ? fmt::format("{} of its Reducer {}", text, record.comm_id)
                                                          : text;
}

std::string FlightRecorder::busy_elsewhere() {
  const std::lock_guard lock(related_->mutex);
  for (const auto& known : related_->members) {
    const auto member = known.lock();
    const auto record = member && member.get() != this ? member->oldest_unfinished() : std::nullopt;
    if (record) return record->label.text_with_step() + " of another group";
  }
  return {};
}

Status FlightRecorder::status() {
  Status status;
  {
    const std::lock_guard lock(mutex_);
    status.communicators_opened = communicators_opened_;
    for (const auto& [comm_id, issued] : communicators_) status.communicators[comm_id] = {issued, nearby(comm_id)};
    if (const Record* record = oldest_unfinished_locked()) status.busy_with = describe(*record);
    for (const auto& [comm_id, issued] : closed_communicators_)
      status.communicators[comm_id] = {.issued = issued, .closed = true};
    status.launches = launches();
    status.messages = messages_;
  }
  if (status.busy_with.empty()) status.busy_elsewhere = busy_elsewhere();
  const std::lock_guard lock(progress_mutex_);
  for (const auto& [comm_id, progress] : progress_) status.communicators[comm_id].progress = progress();
  return status;
}

std::filesystem::path FlightRecorder::write(const std::filesystem::path& folder, int rank, int size,
                                            const Failure& failure) {
  OrderedJson document{
      {"format", "gradsync-flight-record"}, {"version", 1}, {"rank", rank}, {"ranks", size}, {"error", nullptr},
      {"operations", OrderedJson::array()}};
  if (failure.happened())
    document["error"] = {{"message", failure.report().message}, {"culprits", failure.report().culprits}};
  {
    const std::lock_guard lock(mutex_);
    for (const Record* record : kept()) document["operations"].push_back(to_json(*record));
  }
  std::filesystem::path path = folder / fmt::format("rank-{}.{:08x}.json", rank, file_id_);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error) {
    // Write a temporary file and rename it, because the launcher may kill this process at any moment.
    const auto temporary = folder / fmt::format(".{}.{:x}", path.filename().string(), std::random_device()());
    std::ofstream file(temporary);
    file << document.dump(1, ' ', false, OrderedJson::error_handler_t::replace) << '\n';
    file.close();
    file ? std::filesystem::rename(temporary, path, error) : error.assign(errno, std::generic_category());
  }
  if (error) throw FileError(fmt::format("{}: {}", path.string(), error.message()));
  return path;
}

}  // namespace gradsync::detail
