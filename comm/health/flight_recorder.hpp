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

/// A ring buffer of one rank's last operations in a group and its Reducers. It supplies the `Status` with which the
/// rank answers other ranks, and the flight record file. `CommunicatorStatus` defines the terms. Thread-safe.
class FlightRecorder {
 public:
  static constexpr std::size_t kCapacity = 2048;

  enum class State : std::uint8_t { issued, started, done };

  struct NumberedMessage {
    Route route{};
    /// Its number among the messages of that route, counted from 1.
    std::uint64_t number = 0;
  };

  struct Record {
    /// `label.record` is this record's number, counted from 1.
    Label label{};
    int comm_id = 0;
    /// The collective's sequence number in its communicator, or 0 if the operation is not a collective.
    std::uint64_t sequence = 0;
    Signature signature{};
    State state = State::issued;
    std::chrono::system_clock::time_point issued_at{};
    /// The `LaunchEntry::position` of the collective, or 0 if the backend does not launch in one shared order.
    std::uint64_t position = 0;
    /// This is empty unless the operation consists of sends or receives.
    std::vector<NumberedMessage> messages{};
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

  /// Links the new recorder with `parent`, that of the group it is split from, so that a rank that is blocked in one of
  /// the groups is not blamed as the straggler of another.
  static std::shared_ptr<FlightRecorder> make(const FlightRecorder* parent = nullptr);

  int open_communicator();
  void close_communicator(int comm_id);
  bool all_communicators_closed();
  /// Sets a Reducer's progress callback, which the monitor thread calls. On return the old one is no longer running.
  void report_progress(int comm_id, std::function<Progress()> progress);

  /// Returns `label` with the number of the new record. `shared_order` is `Capabilities::shares_order`.
  Label note(int comm_id, Label label, const Signature& signature, bool collective, bool shared_order = false);
  void advance(const Label& label, State state);

  /// Returns the record numbered `label.record`, or the newest unfinished record if that number is 0.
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

  /// Describes an unfinished operation of a linked recorder, or returns an empty string if there is none.
  std::string busy_elsewhere();
  /// Returns null if the record has been overwritten.
  Record* at(std::uint64_t number);
  [[nodiscard]] std::uint64_t oldest() const { return next_ > kCapacity ? next_ - kCapacity : 1; }
  /// Returns all records that are still stored, oldest first.
  std::vector<const Record*> kept();
  const Record* oldest_unfinished_locked();
  std::vector<CommunicatorStatus::Collective> nearby(int comm_id);
  std::vector<LaunchEntry> launches();
  [[nodiscard]] std::string describe(const Record& record) const;

  std::mutex mutex_;
  std::vector<Record> ring_{kCapacity};
  /// Records that left the ring unfinished. They are kept because a hang is most likely to be in one of them.
  std::map<std::uint64_t, Record> evicted_;
  std::uint64_t next_ = 1;
  /// All records in the ring with a lower number than this are done.
  std::uint64_t unfinished_ = 1;
  /// The last sequence number of each open communicator, and of the last few closed ones, by `comm_id`.
  std::map<int, std::uint64_t> communicators_{{0, 0}};
  std::map<int, std::uint64_t> closed_communicators_;
  int communicators_opened_ = 1;
  std::map<int, MessageCounts> messages_;
  std::shared_ptr<Related> related_ = std::make_shared<Related>();
  std::uint64_t last_position_ = 0;

  std::mutex progress_mutex_;
  std::map<int, std::function<Progress()>> progress_;
  /// A random part of the file name, so that different groups and runs do not overwrite each other's files.
  std::uint32_t file_id_ = std::random_device()();
};

}  // namespace gradsync::detail
