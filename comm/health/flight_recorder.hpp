#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include "comm/health/failure.hpp"
#include "comm/health/messages.hpp"
#include "comm/health/signature.hpp"

namespace gradsync::detail {

/// The last operations of one rank of a group, in all its communicators (see `CommunicatorStatus`). Thread-safe.
class FlightRecorder {
 public:
  static constexpr std::size_t kCapacity = 2048;

  enum class State : std::uint8_t { issued, started, done };

  struct Record {
    /// Its `record` is this record's number, counted from 1.
    Label label{};
    int comm_id = 0;
    /// 0 if it is not a collective.
    std::uint64_t sequence = 0;
    Signature signature{};
    State state = State::issued;
    std::chrono::system_clock::time_point issued_at{};
    /// See `Launch`. 0 if it has none.
    std::uint64_t position = 0;
    /// Which of this rank's sends to its peer, or receives from it, this is. Counted from 1.
    std::uint64_t message_number = 0;
  };

  /// Records a blocking call for as long as it lasts.
  class Scope {
   public:
    Scope(FlightRecorder& recorder, int comm_id, Label label, bool collective = true)
        : recorder_(recorder), label_(recorder.note(comm_id, label, Signature::of(label.what), collective)) {
      recorder_.advance(label_, State::started);
    }
    ~Scope() { recorder_.advance(label_, State::done); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    [[nodiscard]] const Label& label() const { return label_; }

   private:
    FlightRecorder& recorder_;
    Label label_;
  };

  /// The recorders of a group and of those split from it know each other, because a rank that waits in one of them is
  /// not to blame for being late in another.
  static std::shared_ptr<FlightRecorder> make(const FlightRecorder* parent = nullptr);

  int open_communicator();
  void close_communicator(int comm_id);
  bool all_communicators_closed();
  /// `progress` is called from another thread and must not wait long. Once it has been replaced it is not running.
  void report_progress(int comm_id, std::function<Progress()> progress);

  /// Returns `label` with the number of the new record. `shared_order` is `Capabilities::shares_order`.
  Label note(int comm_id, Label label, const Signature& signature, bool collective, bool shared_order = false);
  void advance(const Label& label, State state);

  /// Without a number in `label`, the newest unfinished record.
  std::optional<Record> find(const Label& label);
  std::optional<Record> oldest_unfinished();
  Status status();

  /// Writes the records as JSON into `folder`, and returns the file's path. Throws `FileError`.
  std::filesystem::path write(const std::filesystem::path& folder, int rank, int size, const Failure& failure);

 private:
  struct Related {
    std::mutex mutex;
    std::vector<std::weak_ptr<FlightRecorder>> members;
  };

  /// The oldest unfinished operation of another member of the related, or nothing.
  std::string busy_elsewhere();
  /// Null if it is no longer kept.
  Record* at(std::uint64_t number);
  [[nodiscard]] std::uint64_t oldest() const { return next_ > kCapacity ? next_ - kCapacity : 1; }
  /// Oldest first.
  std::vector<const Record*> kept();
  const Record* oldest_unfinished_locked();
  std::vector<CommunicatorStatus::Collective> nearby(int comm_id);
  std::vector<Launch> launches();
  [[nodiscard]] std::string describe(const Record& record) const;

  std::mutex mutex_;
  std::vector<Record> ring_{kCapacity};
  /// Pushed out of the ring before they were done. They are the ones that a diagnosis is about.
  std::map<std::uint64_t, Record> evicted_;
  std::uint64_t next_ = 1;
  /// All before it are done.
  std::uint64_t unfinished_ = 1;
  /// The last sequence of each open communicator.
  std::map<int, std::uint64_t> communicators_{{0, 0}};
  /// Likewise of the last few that were closed.
  std::map<int, std::uint64_t> closed_communicators_;
  int communicators_opened_ = 1;
  std::map<int, MessageCounts> messages_;
  std::shared_ptr<Related> related_ = std::make_shared<Related>();
  std::uint64_t last_position_ = 0;

  std::mutex progress_mutex_;
  std::map<int, std::function<Progress()>> progress_;
  /// Keeps the files of different groups and runs apart.
  std::uint32_t file_id_ = std::random_device()();
};

}  // namespace gradsync::detail
