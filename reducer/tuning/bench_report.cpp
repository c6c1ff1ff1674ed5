// Reads the output of `gradsync bench --json`.
#include "reducer/files/document.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/tuning/sweep.hpp"

namespace gradsync::detail {
namespace {

/// Finds the one-line reports among other output of a launcher or NCCL. If there is none, the whole text is taken as
/// one pretty-printed report.
std::vector<std::string_view> reports_in(std::string_view text) {
  constexpr std::string_view kStart = R"({"format":"gradsync-bench")";
  std::vector<std::string_view> reports;
  for (std::size_t at = text.find(kStart); at != std::string_view::npos; at = text.find(kStart, at)) {
    at += reports.emplace_back(text.substr(at, text.find('\n', at) - at)).size();
  }
  if (reports.empty()) reports.push_back(text);
  return reports;
}

Sweep sweep_of_report(const json::Value& report) {
  check_format(report, "gradsync-bench");
  const std::string backend(json::text(report, "backend"));
  // UCX carries the same algorithms as MPI.
  const bool over_mpi = backend != "nccl";
  const std::string host_transport = backend == "ucx" ? "UCX" : "MPI";
  Sweep sweep{.origin = "gradsync bench over " + (over_mpi ? host_transport : "NCCL"),
              .over_mpi = over_mpi,
              .ranks = static_cast<int>(json::integer(report, "ranks", 1, limits::kRanks)),
              .hosts = static_cast<int>(json::integer(report, "hosts", 1, limits::kRanks))};
  json::read_entries(report, "rows", [&](const json::Value& row) {
    if (json::text(row, "what") != "allreduce" || json::number(row, "size_bytes") == 0) return false;
    const double time_us = json::number(row, "time_us");
    if (time_us == 0) reject(R"("time_us" cannot be 0)");
    // A link's times are indexed by bytes on the wire. On NCCL, f16 is reduce-scattered as f32: 1.5 times the bytes.
    const double traffic = !over_mpi && json::optional_text(row, "dtype") == "f16" ? 1.5 : 1;
    sweep.times_us[traffic * json::number(row, "size_bytes")] = time_us;
    sweep.spreads.push_back(json::number(row, "spread") / 2);
    return true;
  });
  return sweep;
}

}  // namespace

std::vector<Sweep> bench_sweeps(std::string_view text) {
  std::vector<Sweep> sweeps;
  for (const std::string_view report : reports_in(text)) sweeps.push_back(sweep_of_report(json::parse(report)));
  std::erase_if(sweeps, [](const Sweep& sweep) { return sweep.times_us.empty(); });
  if (sweeps.empty()) reject(R"(its "rows" have no allreduce; measure with `gradsync bench allreduce --json`)");
  std::erase_if(sweeps, [](const Sweep& sweep) { return sweep.ranks == 1; });
  if (sweeps.empty()) reject("it was measured on one rank, which sends nothing");
  return sweeps;
}

}  // namespace gradsync::detail
