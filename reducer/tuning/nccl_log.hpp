// Reads the output of nccl-tests in two stages: `parse_text` or `parse_json` extracts tables of rows, and `sweeps_of`
// finds the allreduce runs among them, validates their rows and infers their world size and hosts.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "reducer/tuning/sweep.hpp"

namespace gradsync::detail::nccl_log {

inline constexpr std::size_t kMaxRows = 100'000;

struct PrintedNumber {
  double value = 0;
  /// The largest rounding error that its printed digits allow.
  double error = 0;
  bool has_point = false;
};

struct Row {
  /// The position for error messages, such as "line 7".
  std::string place{};
  double size_bytes = 0;
  double count = 0;
  std::string type{};
  /// Empty for a collective that reduces nothing.
  std::string op{};
  bool has_root = false;
  /// The remaining columns. They hold two groups of `time algbw busbw`: out of place, and then in place.
  std::vector<PrintedNumber> numbers{};
  /// The number of columns in each group, including any after `busbw`.
  std::size_t group_columns = 0;
};

/// A line under "Using devices".
struct ListedRank {
  int rank = 0;
  /// NCCL_TESTS_SPLIT makes one communicator of each group.
  int group = 0;
  std::string host{};
  int device = 0;
  /// The device's PCI address.
  std::string bus{};
};

struct DeviceList {
  std::vector<ListedRank> ranks{};
  /// Whether an ellipsis follows the last line, which means that someone shortened the list.
  bool is_truncated = false;
};

/// The rows under one header.
struct Table {
  DeviceList devices{};
  /// Whether the table has no device list of its own, and so may use that of the previous table.
  bool inherits_devices = false;
  bool has_header = false;
  /// With `-C 1`, the time column has the CPU's time to launch.
  bool has_cpu_times = false;
  /// The output names `sendrecv_perf`, whose rows look like those of an allreduce on 2 ranks.
  bool is_sendrecv = false;
  std::vector<Row> rows{};
};

/// The range of busbw / algbw that the rounded numbers allow. For an allreduce on n ranks it is 2 (n - 1) / n.
struct BusFactor {
  double min = 0;
  double max = std::numeric_limits<double>::infinity();

  [[nodiscard]] bool overlaps(const BusFactor& other) const { return min <= other.max && other.min <= max; }
  [[nodiscard]] BusFactor intersection(const BusFactor& other) const {
    return {std::max(min, other.min), std::min(max, other.max)};
  }
};

struct CheckedRows {
  /// Time by size in bytes: the in-place time if the row has one.
  std::map<double, double> times_us{};
  /// For each size, the relative difference between the out-of-place and in-place times.
  std::vector<double> spreads{};
  BusFactor factor{};
  /// The error message for the first invalid row, or empty.
  std::string error{};
};

/// Infers a run's world size and host count from a device list that may be shortened, missing, or mixed from several
/// jobs. The bus factor gives the world size, exactly for tens of ranks and roughly for thousands. Launchers put
/// equally many ranks on each host, in blocks or round-robin, and few such placements match the listed hostnames and
/// device numbers. If more than one does, the user has to choose with a flag.
class Placement {
 public:
  explicit Placement(const DeviceList& devices = {});

  /// The highest listed rank plus one, or 0.
  [[nodiscard]] int listed() const { return ranks_.empty() ? 0 : ranks_.back().rank + 1; }
  /// Whether several jobs printed their lists at once. Their rows may then be mixed too.
  [[nodiscard]] bool has_concurrent_jobs() const { return concurrent_jobs_; }

  // Unless there is exactly one answer, these two reject the log with an error that names the flag to give.
  [[nodiscard]] int ranks(const BusFactor& factor, const BenchmarkOptions& options) const;
  [[nodiscard]] int hosts(int ranks, const BenchmarkOptions& options) const;

 private:
  void keep_one_job();
  void keep_one_group();
  [[nodiscard]] bool has_device_numbers() const;
  [[nodiscard]] int listed_hosts() const;
  /// The host counts that divide `ranks` evenly and match the listed ranks.
  [[nodiscard]] std::vector<int> even_host_counts(int ranks) const;
  [[nodiscard]] bool fits(int ranks, int hosts, bool in_blocks, bool with_devices) const;

  std::vector<ListedRank> ranks_;  // sorted by rank
  bool is_truncated_ = false;
  bool concurrent_jobs_ = false;
};

using Words = std::span<const std::string>;

/// Calls `read` with the words of each line of a log, and with that line's number in the file, counted from 1.
void for_each_line(std::string_view text, const std::function<void(Words, std::size_t)>& read);
/// Returns the tables that have at least one row.
std::vector<Table> parse_text(std::string_view text);
/// Parses the file that nccl-tests writes with `-J`.
Table parse_json(std::string_view text);

/// Reads the times of one run's rows. In a valid row algbw is size / time, and busbw / algbw is the same in all rows.
/// Those two rules locate the columns, determine the unit of time and detect corrupted rows.
CheckedRows check_rows(const std::vector<const Row*>& rows, bool has_cpu_times);
/// Returns the allreduce runs in the tables, or only the one that `options.run` selects. Rejects a log with none.
std::vector<Sweep> sweeps_of(const std::vector<Table>& tables, const BenchmarkOptions& options);

}  // namespace gradsync::detail::nccl_log
