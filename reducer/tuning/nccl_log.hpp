// The output of nccl-tests. `parse_text` and `parse_json` say what is printed, and `sweeps_of` what that means.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "reducer/tuning/sweep.hpp"

namespace gradsync::detail::nccl_log {

inline constexpr std::size_t kMostRows = 100'000;

/// A number as it was printed.
struct Figure {
  double value = 0;
  /// How far rounding may have moved it.
  double error = 0;
  bool has_point = false;
};

struct Row {
  /// For errors, such as "line 7".
  std::string place{};
  double size_bytes = 0;
  double count = 0;
  std::string type{};
  /// Empty for a collective that reduces nothing.
  std::string op{};
  bool has_root = false;
  /// The numbers that follow. Among them are two groups of `time algbw busbw`: out of place, and then in place.
  std::vector<Figure> figures{};
  /// How many columns a group has, with those after `busbw`.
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
  /// An ellipsis follows the last line.
  bool goes_on = false;
};

/// The rows under one header.
struct Table {
  DeviceList devices{};
  /// The table has no device list of its own, so it has that of the table before it.
  bool borrows_devices = false;
  bool has_header = false;
  /// With `-C 1`, the time column has the CPU's time to launch.
  bool has_cpu_times = false;
  /// The output names `sendrecv_perf`, whose rows look like those of an allreduce on 2 ranks.
  bool is_sendrecv = false;
  std::vector<Row> rows{};
};

/// The tables that have rows.
std::vector<Table> parse_text(std::string_view text);
/// For the file that `-J` writes.
Table parse_json(std::string_view text);

/// The allreduce runs in the tables, or the one that the options choose. There is at least one, or else it rejects.
std::vector<Sweep> sweeps_of(const std::vector<Table>& tables, const BenchmarkOptions& options);

}  // namespace gradsync::detail::nccl_log
