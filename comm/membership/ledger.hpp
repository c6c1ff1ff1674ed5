// What the processes of an elastic job write to its store.
//
// The job is a chain of *epochs*, each with its members. The record of epoch n + 1 is written once, by whoever proposes
// one first, so all processes read the same chain. A member that is done with an epoch writes a *note*. A process that
// wants to become a member registers as a *newcomer*.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/store.hpp>

#include "comm/health/failure.hpp"

namespace gradsync::detail {

/// An epoch's record must fit into one value of a store.
inline constexpr int kMostElasticRanks = 512;

struct Member {
  /// The rank in the epoch. For a newcomer it is the rank that its launcher gave it, or -1 for a spare.
  int rank = -1;
  /// A random name of the process, which its beacon also demands of callers.
  std::string id{};
  std::string host{};
  int port = 0;
  /// The launcher's name for the process.
  std::string tag{};
};

struct Newcomer {
  Member member{};
  /// A digest of the job's options and of what the process has registered.
  std::uint64_t fingerprint = 0;
};

/// What a process has of the job's state.
enum class Holding : std::uint8_t {
  /// It has only what it started with.
  initial,
  /// It has the state from before its `step`.
  whole,
  /// Its update was interrupted.
  nothing,
};

struct Note {
  Holding holding = Holding::initial;
  std::int64_t step = 0;
  /// Whether any step has been applied to its state.
  bool has_trained = false;
  /// Whether it has had an error of its own, and is leaving.
  bool leaves = false;
  /// Why the epoch has ended. The message is empty if that was to admit newcomers.
  Report failure{};
};

struct Loss {
  /// Its rank is -1 if it was a newcomer.
  Member member{};
  std::string reason{};
};

std::string describe(const Loss& loss);

struct Epoch {
  enum class State : std::uint8_t {
    /// The members wait for newcomers, and form no group. Epoch 0, which has no record and no members, is like that.
    waiting,
    running,
    finished,
    stopped,
  };

  std::int64_t number = 0;
  State state = State::waiting;
  /// They are in the order of their ranks.
  std::vector<Member> members{};
  /// The members of the epoch before that are not in this one, and the newcomers that have been given up.
  std::vector<Loss> losses{};
  /// Why the job has stopped, why the epoch before has ended, or the id of the process that has found the job finished.
  std::string reason{};

  /// The rank whose state counts, the step that follows that state, and the ranks that lack it.
  int source = 0;
  std::int64_t step = 0;
  std::vector<int> receivers{};
  bool has_trained = false;
  std::uint64_t fingerprint = 0;
  /// The job's rule, for its launcher to read.
  int min_size = 0;

  /// How many registrations of newcomers have been dealt with, and those of them that still wait.
  int newcomers_seen = 0;
  std::vector<Newcomer> spares{};
  /// How often `step` has failed without a loss, and how often a rank has thrown in it.
  int failures_without_loss = 0;
  int throws = 0;

  [[nodiscard]] const Member* find(const std::string& id) const;
  [[nodiscard]] bool has_ended() const { return state >= State::finished; }
};

/// Reads and writes those records. Every method throws what the store does.
class Ledger {
 public:
  explicit Ledger(Store store) : store_(std::move(store)) {}
  /// Connects a launcher to its own job's store. Throws `Error`.
  static Ledger on_server(const StoreServerOptions& server);

  [[nodiscard]] std::optional<Epoch> epoch(std::int64_t number) const;
  /// Returns the epoch of that number, which is `proposal` unless another came first.
  [[nodiscard]] Epoch propose(const Epoch& proposal) const;

  [[nodiscard]] std::optional<Note> note(std::int64_t epoch, const Member& author) const;
  void write_note(std::int64_t epoch, const Member& author, Note note) const;

  [[nodiscard]] std::optional<Newcomer> newcomer(int index) const;
  /// Takes the first free index from `first` on.
  void register_newcomer(const Newcomer& newcomer, int first) const;

  /// Whether the process that was to report the job's result has come to its end in good order.
  [[nodiscard]] bool is_reported() const { return store_.get("elastic-reported").has_value(); }
  void set_reported() const { store_.set("elastic-reported", "yes"); }

  /// Returns a store for the rendezvous of one epoch, on which no process of another epoch can intrude.
  [[nodiscard]] Store store_for(std::int64_t epoch) const;

 private:
  Store store_;
};

}  // namespace gradsync::detail
