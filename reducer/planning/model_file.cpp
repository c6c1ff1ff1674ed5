// Cost models: their own files, and the benchmarks' output that they are fitted from.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <set>
#include <sstream>

#include "comm/refuse.hpp"
#include "reducer/planning/cost.hpp"
#include "reducer/planning/document.hpp"

namespace gradsync {
namespace detail {
namespace {

constexpr const char* kModelFormat = "gradsync-cost-model";
constexpr double kLeastSweptBytes = 1 << 20;

/// A benchmark's rows.
struct Sweep {
  int ranks = 0;
  int hosts = 1;
  std::map<double, double> times_us{};
  /// For each row, as a share of its time.
  std::vector<double> scatter{};

  void add(double size_bytes, double time_us, double row_scatter) {
    if (!(size_bytes > 0)) return;
    if (!(time_us > 0) || !std::isfinite(row_scatter)) refuse("an allreduce cannot take {} microseconds", time_us);
    times_us[size_bytes] = time_us;
    scatter.push_back(row_scatter);
  }
};

CostModel fit(Sweep sweep, std::string_view origin) {
  if (sweep.times_us.size() < 2 || sweep.times_us.rbegin()->first < kLeastSweptBytes ||
      sweep.times_us.begin()->first * 16 > sweep.times_us.rbegin()->first) {
    refuse("its allreduces do not span enough sizes to tell latency from bandwidth; measure with -b 8 -e 256M -f 2");
  }
  if (sweep.ranks < 2) refuse("it was measured on one rank, which sends nothing");
  std::ranges::sort(sweep.scatter);
  Link link{.ranks = sweep.ranks,
            .hosts = sweep.hosts,
            .noise = sweep.scatter[sweep.scatter.size() / 2],
            .source = fmt::format("{} with {} ranks on {} host{}", origin, sweep.ranks, sweep.hosts,
                                  sweep.hosts == 1 ? "" : "s")};
  // A sweep in small steps is thinned to about six sizes for each doubling.
  for (const auto& [size_bytes, time_us] : sweep.times_us) {
    if (link.times.empty() || size_bytes > 1.12 * link.times.back().size_bytes)
      link.times.push_back({size_bytes, time_us});
  }
  check_link(link);
  return sweep.hosts > 1 ? CostModel{.between_hosts = std::move(link)} : CostModel{.within_host = std::move(link)};
}

int whole_number(const nlohmann::json& object, const char* key) {
  const nlohmann::json& value = object.at(key);
  if (!value.is_number_unsigned() || value > 1 << 20) refuse("\"{}\" must be a whole number up to 2^20", key);
  return value.get<int>();
}

CostModel fit_bench(const nlohmann::json& report) {
  check_format(report, "gradsync-bench");
  Sweep sweep{whole_number(report, "ranks"), whole_number(report, "hosts")};
  for (const nlohmann::json& row : report.at("rows")) {
    if (row.at("what") != "allreduce") continue;
    sweep.add(row.at("size_bytes").get<double>(), row.at("time_us").get<double>(), row.at("spread").get<double>() / 2);
  }
  return fit(std::move(sweep), report.at("backend") == "nccl" ? "gradsync bench over NCCL" : "gradsync bench over MPI");
}

std::optional<double> number_in(const std::string& word) {
  std::istringstream stream(word);
  stream.imbue(std::locale::classic());
  double value = 0;
  return stream >> value && stream.eof() ? std::optional(value) : std::nullopt;
}

/// Reads the lines of nccl-tests. Its columns have changed over the years, but each row has two groups of `time algbw
/// busbw errors`, of which the second is in place.
class NcclLog {
 public:
  void read(std::vector<std::string> words) {
    // A launcher may have put its own tag first.
    const auto starts = [](const std::string& word) { return word.ends_with('#') || number_in(word); };
    words.erase(words.begin(), std::ranges::find_if(words, starts));
    if (words.empty()) return;
    words[0].ends_with('#') ? read_comment(words) : read_row(words);
  }

  Sweep finish() {
    if (sweep_.times_us.empty())
      refuse("it is neither a cost model, nor JSON from `gradsync bench`, nor a log of nccl-tests");
    if (ranks_.empty())
      refuse("the log lacks its \"Using devices\" lines, which say how many ranks and hosts there were");
    sweep_.ranks = static_cast<int>(ranks_.size());
    sweep_.hosts = static_cast<int>(hosts_.size());
    if (!is_allreduce_ || std::abs(bus_factor_ - (2 - (2.0 / sweep_.ranks))) > 0.05) {
      refuse("the log is not that of all_reduce_perf on the {} ranks that it lists", sweep_.ranks);
    }
    return sweep_;
  }

 private:
  void read_comment(const std::vector<std::string>& words) {
    const auto on = std::ranges::find(words, "on");
    if (words.size() > 3 && words[1] == "Rank" && words.end() - on > 1) {
      ranks_.insert(words[2]);
      hosts_.insert(on[1]);
    }
    if (std::ranges::find(words, "busbw") != words.end()) {
      first_time_ = static_cast<std::size_t>(std::ranges::find(words, "algbw") - words.begin()) - 2;
    }
  }

  void read_row(const std::vector<std::string>& words) {
    if (first_time_ < 2 || first_time_ > words.size() || words.size() < first_time_ + 8) return;
    const auto column = [&](std::size_t index) { return number_in(words[first_time_ + index]).value_or(0); };
    const double time_us = column(4);
    if (time_us == 0 || column(0) == 0) return;
    sweep_.add(number_in(words[0]).value_or(0), time_us, std::abs(column(0) - time_us) / time_us);
    if (column(5) > best_bandwidth_) {
      best_bandwidth_ = column(5);
      bus_factor_ = column(6) / best_bandwidth_;
    }
    is_allreduce_ = is_allreduce_ && words[3] != "none" && (first_time_ < 5 || words[4] == "-1");
  }

  Sweep sweep_;
  std::set<std::string> ranks_;
  std::set<std::string> hosts_;
  std::size_t first_time_ = 0;
  double best_bandwidth_ = 0;
  double bus_factor_ = 0;
  bool is_allreduce_ = true;
};

CostModel fit_nccl_log(const std::string& text) {
  NcclLog log;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    log.read({std::istream_iterator<std::string>(words), {}});
  }
  return fit(log.finish(), "nccl-tests");
}

std::optional<Link> link_in(const nlohmann::json& document, const char* key) {
  const nlohmann::json object = document.value(key, nlohmann::json());
  if (object.is_null()) return std::nullopt;
  Link link{.ranks = whole_number(object, "ranks"),
            .hosts = whole_number(object, "hosts"),
            .noise = object.value("noise", 0.0),
            .source = object.value("source", "")};
  for (const nlohmann::json& time : object.at("times")) {
    link.times.push_back({time.at("size_bytes").get<double>(), time.at("time_us").get<double>()});
  }
  check_link(link);
  return link;
}

CostModel parse_cost_model(const std::string& text) {
  // A launcher or NCCL may have printed lines of its own around the report.
  if (const std::size_t at = text.find(R"({"format":"gradsync-bench")"); at != std::string::npos) {
    return fit_bench(parse_document(std::string_view(text).substr(at, text.find('\n', at) - at)));
  }
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos || text[first] != '{') return fit_nccl_log(text);
  const nlohmann::json document = parse_document(text);
  if (document.value("format", "") == "gradsync-bench") return fit_bench(document);
  check_format(document, kModelFormat);
  CostModel model{link_in(document, "within_host"), link_in(document, "between_hosts")};
  if (!model.within_host && !model.between_hosts) refuse(R"(it has neither "within_host" nor "between_hosts")");
  return model;
}

}  // namespace
}  // namespace detail

CostModel read_cost_model(const std::string& path) { return detail::interpret_file(path, detail::parse_cost_model); }

std::string format_cost_model(const CostModel& model) {
  using Ordered = nlohmann::ordered_json;
  Ordered document{{"format", detail::kModelFormat}, {"version", 1}};
  for (const auto& [key, link] :
       {std::pair{"within_host", model.within_host}, {"between_hosts", model.between_hosts}}) {
    if (!link) continue;
    Ordered times = Ordered::array();
    for (const auto& [size_bytes, time_us] : link->times)
      times.push_back({{"size_bytes", size_bytes}, {"time_us", time_us}});
    document[key] = {{"source", link->source},
                     {"ranks", link->ranks},
                     {"hosts", link->hosts},
                     {"noise", link->noise},
                     {"times", times}};
  }
  return detail::format_document(document);
}

}  // namespace gradsync
