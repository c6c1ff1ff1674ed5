// Reads the times from the rows of nccl-tests, and checks that they are consistent.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {
namespace {

/// The meaning of the time column. nccl-tests printed milliseconds before 2019.
enum class TimeColumn : std::uint8_t { microseconds, milliseconds, cpu_time };

/// The relative error allowed between algbw and size / time, and in an algbw from which a time is derived.
constexpr double kSlack = 0.05;

struct Timed {
  /// 0 if algbw has too few digits to derive a time from.
  double time_us = 0;
  BusFactor factor{};
};

/// Reads `time algbw busbw` from `row.numbers[at]` on. Returns nothing if those three are not consistent.
std::optional<Timed> group_at(const Row& row, std::size_t at, TimeColumn column) {
  const PrintedNumber& time = row.numbers[at];
  const PrintedNumber& algbw = row.numbers[at + 1];
  const PrintedNumber& busbw = row.numbers[at + 2];
  // A spreadsheet drops the decimal point of a whole number, so such a group is recognised by its position.
  const bool in_its_column = at == 0 || at == row.group_columns;
  const bool ends_like_group = at + 3 < row.numbers.size() && !row.numbers[at + 3].has_point;
  if (time.value <= 0 || !((algbw.has_point && busbw.has_point) || (in_its_column && ends_like_group))) return {};
  Timed timed;
  timed.factor.min = std::max(0.0, busbw.value - busbw.error) / (algbw.value + algbw.error);
  if (algbw.value > algbw.error) timed.factor.max = (busbw.value + busbw.error) / (algbw.value - algbw.error);
  if (timed.factor.min > 2) return {};
  if (column == TimeColumn::cpu_time) {
    if (!in_its_column && !ends_like_group) return {};
    if (algbw.error <= kSlack * algbw.value) timed.time_us = row.size_bytes / algbw.value / 1e3;
    return timed;
  }
  timed.time_us = time.value * (column == TimeColumn::milliseconds ? 1e3 : 1);
  const double expected = row.size_bytes / timed.time_us / 1e3;
  const double allowed = algbw.error + (expected * (kSlack + std::min(time.error / time.value, 0.5)));
  return std::abs(algbw.value - expected) <= allowed ? std::optional(timed) : std::nullopt;
}

/// Returns the out-of-place and in-place groups, or as many of them as are consistent.
std::vector<Timed> groups_of(const Row& row, TimeColumn column) {
  std::vector<Timed> groups;
  for (std::size_t at = 0; at + 2 < row.numbers.size() && groups.size() < 2; ++at) {
    const std::optional<Timed> group = group_at(row, at, column);
    if (!group || (!groups.empty() && !groups[0].factor.overlaps(group->factor))) continue;
    groups.push_back(*group);
    at += row.group_columns - 1;
  }
  return groups;
}

TimeColumn unit_of(const std::vector<const Row*>& rows) {
  const auto passing = [&](TimeColumn column) {
    return std::ranges::count_if(rows, [&](const Row* row) { return !groups_of(*row, column).empty(); });
  };
  return std::ranges::max({TimeColumn::microseconds, TimeColumn::milliseconds}, {}, passing);
}

}  // namespace

CheckedRows check_rows(const std::vector<const Row*>& rows, bool has_cpu_times) {
  const TimeColumn column = has_cpu_times ? TimeColumn::cpu_time : unit_of(rows);
  CheckedRows checked;
  const auto fail = [&](const Row& row, std::string_view cause) {
    if (checked.error.empty()) checked.error = fmt::format("{}: {}", row.place, cause);
  };
  for (const Row* row : rows) {
    const std::vector<Timed> groups = groups_of(*row, column);
    if (groups.empty()) {
      // A row with too few numbers was truncated, which is not an error.
      if (row->numbers.size() < 2 * row->group_columns) continue;
      fail(*row,
           "its time is not its size / algbw, so the row is damaged, or it has the CPU's time of a run with -C 1");
      continue;
    }
    const BusFactor factor = groups.front().factor.intersection(groups.back().factor);
    if (!checked.factor.overlaps(factor)) {
      fail(*row, "its busbw / algbw is not that of the rows before it, so a row is damaged, or two runs are mixed");
      continue;
    }
    checked.factor = checked.factor.intersection(factor);
    const double time_us = groups.back().time_us;
    if (time_us == 0) continue;
    checked.times_us[row->size_bytes] = time_us;
    if (groups.size() == 2 && groups[0].time_us > 0) {
      checked.spreads.push_back(std::abs(groups[0].time_us - time_us) / time_us);
    }
  }
  return checked;
}

}  // namespace gradsync::detail::nccl_log
