// Parses the text output of nccl-tests. Lines may have any prefix, other output may come between or inside them, and
// the columns vary by version, so nothing is located by position. A row is recognised by `size count type`, a device by
// `Rank N ... on HOST`, and a header by `algbw busbw`, wherever those words occur.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <utility>

#include "reducer/files/limits.hpp"
#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {
namespace {

constexpr std::size_t kMaxNumbersPerRow = 64;
constexpr std::array<std::string_view, 10> kTypeStems{"float", "half", "bfloat", "double", "int",
                                                      "uint",  "char", "f8e",    "fp8",    "bf16"};
constexpr std::array<std::string_view, 6> kOps{"sum", "prod", "max", "min", "avg", "mulsum"};

bool has_digits_only(std::string_view word) {
  return !word.empty() && word.size() < 16 && word.find_first_not_of("0123456789") == std::string_view::npos;
}

std::optional<int> index_in(const std::string& word) {
  if (!has_digits_only(word) || std::stoll(word) >= limits::kRanks) return std::nullopt;
  return std::stoi(word);
}

/// With two or more decimals, nccl-tests has rounded, so the error is half a unit of the last digit. With fewer, it may
/// have truncated, so the error is a whole unit.
std::optional<PrintedNumber> parse_printed_number(std::string_view word) {
  if (word == "N/A") return PrintedNumber();
  double value = 0;
  const auto [end, failure] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (failure != std::errc() || end != word.data() + word.size() || !std::isfinite(value) || value < 0) return {};
  const std::string_view digits = word.substr(0, word.find_first_of("eE"));
  const std::size_t point = digits.find('.');
  const double decimals = point == std::string_view::npos ? 0 : static_cast<double>(digits.size() - point - 1);
  const double exponent = digits.size() < word.size() && value > 0 ? std::floor(std::log10(value)) : 0;
  return PrintedNumber{value, std::pow(10, exponent - decimals) / (decimals < 2 ? 1 : 2),
                       point != std::string_view::npos};
}

bool is_decimal(const std::string& word) { return parse_printed_number(word).value_or(PrintedNumber()).has_point; }

bool begins_row(Words words) {
  if (words.size() < 3 || !has_digits_only(words[0]) || !has_digits_only(words[1])) return false;
  return std::ranges::any_of(kTypeStems, [&](std::string_view stem) {
    const std::string_view type = words[2];
    return type == stem || (type.starts_with(stem) && has_digits_only(type.substr(type.size() - 1)));
  });
}

/// Drops an NCCL_DEBUG message, which starts with `host:pid:tid [device] NCCL INFO`. The hostname is kept, because it
/// may be joined to the last word of a row.
Words before_nccl_message(Words words) {
  const auto marker = std::ranges::adjacent_find(words, [](const std::string& first, const std::string& second) {
    return first == "NCCL" && (second == "INFO" || second == "WARN" || second == "TRACE");
  });
  if (marker == words.end()) return words;
  return words.first(static_cast<std::size_t>(std::max<std::ptrdiff_t>(marker - words.begin() - 3, 0)));
}

class TextReader {
 public:
  void read_line(Words words, std::size_t number) {
    // The rest of a row that other output has interrupted comes on a line of its own.
    bool continues_row = std::ranges::any_of(words, is_decimal);
    bool lists_rank = false;
    while (!words.empty()) {
      if (begins_row(words)) {
        words = read_row(words, number);
        continues_row = true;
        continue;
      }
      lists_rank = read_listed_rank(words) || lists_rank;
      read_keyword(words, lists_rank);
      if (continues_row) add_number(words[0]);
      words = words.subspan(1);
    }
  }

  std::vector<Table> finish() {
    if (tables_.back().rows.empty()) tables_.pop_back();
    return std::move(tables_);
  }

 private:
  /// The table that a header or a device list belongs to, which is a new one if the last has rows.
  Table& next_table(bool has_own_devices) {
    if (!tables_.back().rows.empty()) tables_.push_back({.inherits_devices = true});
    Table& table = tables_.back();
    if (has_own_devices) table.inherits_devices = false;
    return table;
  }

  void read_keyword(Words words, bool lists_rank) {
    const std::string& word = words[0];
    const std::string_view next = words.size() > 1 ? std::string_view(words[1]) : "";
    if (word == "Using" && next == "devices") next_table(true);
    if (word == "algbw" && next == "busbw") next_table(false).has_header = true;
    if (word == "cputime" && next == "algbw") next_table(false).has_cpu_times = true;
    if (word.find("_perf") != std::string::npos) names_sendrecv_ = word.find("sendrecv_perf") != std::string::npos;
    if (word.starts_with("...") && !lists_rank && !tables_.back().has_header && tables_.back().rows.empty()) {
      tables_.back().devices.is_truncated = true;
    }
  }

  bool read_listed_rank(Words words) {
    if (words[0] != "Rank" || words.size() < 4) return false;
    const std::optional<int> rank = index_in(words[1]);
    const Words near = words.first(std::min<std::size_t>(words.size() - 1, 7));
    const auto on = std::ranges::find(near, "on");
    if (!rank || on == near.end() || (words[2] != "Group" && words[2] != "Pid" && words[2] != "on")) return false;
    const Words tail(on + 1, words.end());
    // In a line that was wrapped or interrupted, the host's name may be only a part of it.
    const bool has_device = tail.size() > 2 && tail[1] == "device";
    if (!has_device && (tail.size() < 2 || !tail[1].starts_with("..."))) return false;
    ListedRank listed{
        .rank = *rank, .group = words[2] == "Group" ? index_in(words[3]).value_or(0) : 0, .host = tail[0]};
    if (has_device) {
      listed.device = index_in(tail[2]).value_or(0);
      for (const std::string& part : tail.subspan(3, std::min<std::size_t>(tail.size() - 3, 3))) listed.bus += part;
    }
    DeviceList& devices = next_table(true).devices;
    devices.ranks.push_back(std::move(listed));
    devices.is_truncated = false;
    return true;
  }

  /// Returns the words after the row.
  Words read_row(Words words, std::size_t number) {
    if (++rows_ > kMaxRows) reject("it has more rows than the limit of {}", kMaxRows);
    Table& table = tables_.back();
    if (table.rows.empty()) table.is_sendrecv = std::exchange(names_sendrecv_, false);
    Row& row = table.rows.emplace_back(Row{.place = fmt::format("line {}", number),
                                           .size_bytes = std::stod(words[0]),
                                           .count = std::stod(words[1]),
                                           .type = words[2]});
    words = words.subspan(3);
    for (const std::string_view op : kOps) {
      if (!words.empty() && words[0].starts_with(op)) row.op = op;
    }
    if (!words.empty() && (!row.op.empty() || words[0] == "none")) words = words.subspan(1);
    // Old versions have no root column. There the fourth word is the error, which has no decimal point.
    row.has_root = words.size() > 3 && has_digits_only(words[0]) && is_decimal(words[2]) && is_decimal(words[3]);
    if (row.has_root || (!words.empty() && words[0].starts_with("-1"))) words = words.subspan(1);
    while (!words.empty() && !begins_row(words) && add_number(words[0])) words = words.subspan(1);
    row.group_columns = std::max<std::size_t>(row.numbers.size() / 2, 3);
    return words;
  }

  bool add_number(std::string_view word) {
    std::vector<Row>& rows = tables_.back().rows;
    const std::optional<PrintedNumber> number_read = parse_printed_number(word);
    if (!number_read || rows.empty() || rows.back().numbers.size() == kMaxNumbersPerRow) return false;
    rows.back().numbers.push_back(*number_read);
    return true;
  }

  std::vector<Table> tables_ = std::vector<Table>(1);
  std::size_t rows_ = 0;
  bool names_sendrecv_ = false;
};

}  // namespace

std::vector<Table> parse_text(std::string_view text) {
  TextReader reader;
  for_each_line(text, [&](Words words, std::size_t number) { reader.read_line(before_nccl_message(words), number); });
  return reader.finish();
}

}  // namespace gradsync::detail::nccl_log
