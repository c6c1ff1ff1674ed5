#pragma once

#include <cstdint>
#include <deque>
#include <fstream>
#include <memory>
#include <string>

#include "comm/device/stopwatch.hpp"
#include "reducer/step/step_observer.hpp"

namespace gradsync::detail {

/// Writes one rank's passes to a trace, a window at a time. On a GPU a pass is written once the device has run it, and
/// only the destructor waits for that. An error ends the recording with a warning, and not the training.
class TraceRecorder final : public StepObserver {
 public:
  /// Creates and returns the folder `asked`, or else GRADSYNC_TRACES. Empty means no recording. Throws `FileError`.
  static std::string prepare_folder(const std::string& asked);

  /// The file is named after the time `name_us`, which is the same on all ranks.
  TraceRecorder(const Context& context, const ParameterTable& table, const ReducerOptions& options,
                std::int64_t name_us);
  ~TraceRecorder() override;

  void begin(const Pass& pass, Stream stream) override;
  void hook(ParameterId id, Stream stream, std::optional<std::size_t> rows) override {
    add({.what = Entry::What::hook, .id = id, .rows = rows}, stream);
  }
  void end_backward(Stream stream, bool abandoned) override { add({Entry::What::end_backward, abandoned}, stream); }
  void end_pass(Stream stream) override;
  /// Drops the window, and ignores all calls until the next `begin`.
  void cancel() override;

 private:
  /// An observer call whose timestamp the stopwatch has not delivered yet.
  struct Entry {
    enum class What : std::uint8_t { begin, hook, end_backward, end_pass, cancel };
    What what;
    /// This is `sync` for `begin`, and `abandoned` for `end_backward`.
    bool flag = false;
    ParameterId id = 0;
    double weight = 1;
    /// Only the number of rows is recorded, because the rows of an embedding would reveal the training data.
    std::optional<std::size_t> rows{};
  };

  void add(const Entry& entry, Stream stream);
  /// Writes the entries whose timestamps have arrived, and returns whether none is left.
  bool write_timed_entries();
  void apply(const Entry& entry, double at_us);
  void write(const std::string& lines);
  void stop(std::string_view cause);

  const Context& context_;
  std::string path_;
  std::ofstream file_;
  /// Null once the recording has stopped.
  std::unique_ptr<Stopwatch> stopwatch_;
  std::deque<Entry> entries_;
  bool recording_ = false;

  /// The lines of the window so far.
  std::string window_;
  std::size_t window_passes_ = 0;
  bool sync_ = false;
  double began_us_ = 0;
  std::optional<double> ended_us_;
  std::size_t passes_ = 0;
  std::size_t size_bytes_ = 0;
};

}  // namespace gradsync::detail
