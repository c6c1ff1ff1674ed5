#include <algorithm>
#include <cmath>
#include <tuple>

#include "reducer/files/json.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {
namespace {

/// nccl-tests writes its JSON as it runs, so a killed run leaves it truncated. This keeps the members and results that
/// are complete.
json::Value parse_unfinished(std::string_view text) {
  using Event = json::Value::parse_event_t;
  json::Value whole{{"results", json::Value::array()}};
  std::string key;
  const auto keep = [&](int depth, Event event, json::Value& parsed) {
    if (depth == 1 && event == Event::key) key = parsed.get<std::string>();
    if (key == "results" && depth == 2 && event == Event::object_end) {
      whole[key].push_back(parsed);
      return false;
    }
    if (key != "results" && depth == 1 && (event == Event::object_end || event == Event::array_end))
      whole[key] = parsed;
    return true;
  };
  std::ignore = json::Value::parse(text, keep, false);
  return whole;
}

int index_at(const json::Value& object, const char* key, int fallback) {
  if (json::find(object, key) == nullptr) return fallback;
  return static_cast<int>(json::integer(object, key, fallback, limits::kRanks - 1));
}

/// The file lists only the first device of each process.
DeviceList devices_in(const json::Value& config) {
  if (json::find(config, "devices") == nullptr) return {};
  const std::vector<ListedRank> firsts = json::read_entries(config, "devices", [](const json::Value& entry) {
    return ListedRank{static_cast<int>(json::integer(entry, "rank", 0, limits::kRanks - 1)),
                      index_at(entry, "group", 0), json::text(entry, "hostname"), index_at(entry, "device", 0),
                      json::optional_text(entry, "device_hex")};
  });
  const std::int64_t each = std::int64_t{index_at(config, "nthreads", 1)} * index_at(config, "ngpus", 1);
  DeviceList devices;
  for (ListedRank listed : firsts) {
    if (listed.rank % each != 0) continue;
    if (std::max<std::int64_t>(listed.rank, std::ssize(devices.ranks)) + each > limits::kRanks) {
      reject(R"("nthreads" and "ngpus" make more ranks than the limit of {})", limits::kRanks);
    }
    for (std::int64_t i = 0; i < each; ++i, ++listed.rank, ++listed.device) devices.ranks.push_back(listed);
  }
  return devices;
}

Row row_in(const json::Value& result, Table& table) {
  Row row{.size_bytes = json::number(result, "size"),
          .count = json::number(result, "count"),
          .type = json::text(result, "type"),
          .op = json::optional_text(result, "redop"),
          .group_columns = 3};
  if (row.op == "none") row.op.clear();
  const json::Value* root = json::find(result, "root");
  row.has_root = root != nullptr && root->dump().find("-1") == std::string::npos;
  const auto add_group = [&](const json::Value& group) {
    const bool is_cpu_time = json::find(group, "cpu_time") != nullptr;
    table.has_cpu_times = table.has_cpu_times || is_cpu_time;
    for (const char* key : {is_cpu_time ? "cpu_time" : "time", "alg_bw", "bus_bw"}) {
      const double value = json::number(group, key);
      // nccl-tests prints six decimals. A number with only two may have been rounded by another tool.
      row.numbers.push_back({value, std::round(value * 100) / 100 == value ? 5e-3 : 5e-7, true});
    }
  };
  for (const char* key : {"out_of_place", "in_place"}) {
    if (row.size_bytes > 0 && json::find(result, key) != nullptr) json::read_member(result, key, add_group);
  }
  return row;
}

}  // namespace

Table parse_json(std::string_view text) {
  json::Value document;
  try {
    document = json::parse(text);
  } catch (const json::CutShort&) {
    document = parse_unfinished(text);
  }
  Table table{.has_header = true};
  if (json::find(document, "config") != nullptr) table.devices = json::read_member(document, "config", devices_in);
  const json::Value* arguments = json::find(document, "args");
  table.is_sendrecv = arguments != nullptr && arguments->dump().find("sendrecv_perf") != std::string::npos;
  if (json::list(document, "results").size() > kMaxRows) reject("it has more results than the limit of {}", kMaxRows);
  table.rows =
      json::read_entries(document, "results", [&](const json::Value& result) { return row_in(result, table); });
  for (std::size_t i = 0; i < table.rows.size(); ++i) table.rows[i].place = fmt::format("results[{}]", i);
  return table;
}

}  // namespace gradsync::detail::nccl_log
