#include <fmt/format.h>

#include <regex>

#include <gradsync/planning.hpp>

#include "tests/support/backward.hpp"
#include "tests/support/files.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

// Files of version 1, which every release must read.
constexpr const char* kPlanFile = R"({"format": "gradsync-plan", "version": 1, "later": 0, "buckets": [
  {"parameters": [{"name": "b \"é\"", "elements": 1, "dtype": "f32"}]},
  {"parameters": [{"name": "w", "elements": 6, "dtype": "bf16"}]}]})";
constexpr const char* kModelFile = R"({"format": "gradsync-cost-model", "version": 1, "between_hosts": {
  "source": "s", "ranks": 16, "hosts": 2, "noise": 0.5,
  "times": [{"size_bytes": 8, "time_us": 20}, {"size_bytes": 1e6, "time_us": 90.5}]}})";
constexpr const char* kBenchFile =
    R"({"format":"gradsync-bench","version":1,"backend":"mpi","ranks":4.0,"hosts":1,"rows":[)"
    R"({"what":"allreduce","size_bytes":8,"time_us":2,"spread":0.1},)"
    R"({"what":"allreduce","size_bytes":1e8,"time_us":9e3,"spread":0.2}]})";

std::vector<Parameter> two_parameters() { return {{"w", {2, 3}, DType::bf16}, {"b \"é\"", {}}}; }

std::string replaced(const std::string& text, const char* pattern, const char* with) {
  return std::regex_replace(text, std::regex(pattern), with);
}

TEST(PlanFiles, AreReadByNameHoweverTheyWereSaved) {
  Files files;
  const Plan expected{{{{1}}, {{0}}}};
  for (const std::string& text : {std::string(kPlanFile), "\xEF\xBB\xBF" + replaced(kPlanFile, "\n", "\r\n\r\n"),
                                  format_plan(expected, two_parameters())}) {
    EXPECT_EQ(layout_of(read_plan(files.add(text), two_parameters())), layout_of(expected));
  }
  EXPECT_EQ(layout_of(read_plan(files.add(kPlanFile), {two_parameters()[1], two_parameters()[0]})), (Layout{{0}, {1}}));
}

TEST(PlanFiles, OfAnotherModelOrVersionAreRejectedByName) {
  Files files;
  const auto rejected = [&](const std::string& text, const std::vector<Parameter>& parameters, const char* words) {
    const std::string path = files.add(text);
    return throws<FileError>([&] { read_plan(path, parameters); }, {path, words});
  };
  std::vector<Parameter> other = two_parameters();
  other.push_back({"extra", {1}});
  EXPECT_TRUE(rejected(kPlanFile, other, "another model: it lacks \"extra\""));
  EXPECT_TRUE(rejected(kPlanFile, {other[1]}, "this one has no \"w\""));
  EXPECT_TRUE(rejected(replaced(kPlanFile, ": 6", ": 7"), two_parameters(), "\"w\" has 7 elements"));
  EXPECT_TRUE(rejected(replaced(kPlanFile, "bf16", "f16"), two_parameters(), "of \"f16\""));
  EXPECT_TRUE(rejected(replaced(kPlanFile, "version\": 1", "version\": 2"), two_parameters(), "version 2"));
  EXPECT_TRUE(rejected(kModelFile, two_parameters(), "gradsync-plan"));
  EXPECT_TRUE(rejected(std::string(kPlanFile).substr(0, 100), two_parameters(), "cut short"));
  EXPECT_TRUE(rejected(std::string(100'000, '['), two_parameters(), "nested"));
  EXPECT_TRUE(rejected("", two_parameters(), "empty"));
  EXPECT_TRUE(throws<UsageError>([] { format_plan({{{{0, 1}}}}, {{"x", {1}}, {"x", {1}}}); }, {"two parameters"}));
}

TEST(JsonFiles, TakeAWholeNumberHoweverItIsSpelt) {
  Files files;
  const std::string model = replaced(replaced(kModelFile, ": 16", ": 16.0"), "\": 1,", "\": 1.0,");
  EXPECT_EQ(read_cost_model(files.add("```json\n" + model + "\n```\n")).between_hosts.value_or(Link()).ranks, 16);
  EXPECT_EQ(read_plan(files.add(replaced(kPlanFile, ": 6", ": 0.6e1")), two_parameters()).buckets.size(), 2U);
  const Link bench = read_cost_model(files.add(kBenchFile)).within_host.value_or(Link());
  EXPECT_EQ(std::tie(bench.ranks, bench.over_mpi), std::tuple(4, true));
}

TEST(JsonFiles, NameTheKeyOfWhatIsWrong) {
  Files files;
  for (const auto& [text, pattern, with, words] : {
           std::tuple{kModelFile, "16", "16.5", R"(between_hosts: "ranks" must be a whole number)"},
           {kModelFile, "90.5", R"("90.5")", R"(between_hosts: times[1]: "time_us" must be a number)"},
           {kModelFile, "\"hosts", "\"nodes", R"(between_hosts: "hosts" is missing)"},
           {kModelFile, "0.5,", "true,", R"("noise" must be a number)"},
           {kModelFile, "\"s\"", "7", R"("source" must be a string)"},
           {kModelFile, R"("times": \[)", "\n\n\"times\" [", R"(line 5, column 9, after the key "times")"},
           {kBenchFile, "\"spread\":0.2", "\"spread\":[]", R"(rows[1]: "spread" must be a number)"},
           {kBenchFile, "\"backend", "\"other", R"("backend" is missing)"},
       }) {
    const std::string path = files.add(replaced(text, pattern, with));
    EXPECT_TRUE(throws<FileError>([&] { read_cost_model(path); }, {path, words}));
  }
  const std::string path = files.add(replaced(kPlanFile, ": 6", ": \"6\""));
  EXPECT_TRUE(throws<FileError>([&] { read_plan(path, two_parameters()); },
                                {R"(buckets[1]: parameters[0]: "elements" must be a whole number)"}));
}

TEST(BenchFiles, WithSeveralReportsGiveAllOrTheOneThatIsChosen) {
  Files files;
  const std::string path =
      files.add(fmt::format("0: {}\nNCCL INFO\n{}\n", kBenchFile, replaced(kBenchFile, "4\\.0", "8")));
  EXPECT_EQ(read_cost_model(files.add(format_cost_model(read_cost_model(path)))).other_sizes.at(0).ranks, 4);
  const CostModel saved = read_cost_model(files.add(format_cost_model(read_cost_model(path, {.run = 2}))));
  const Link link = saved.within_host.value_or(Link());
  EXPECT_EQ(std::tie(link.ranks, link.over_mpi), std::tuple(8, true));
}

TEST(ModelFiles, KeepEveryFigure) {
  Files files;
  const CostModel model = read_cost_model(files.add(format_cost_model(read_cost_model(files.add(kModelFile)))));
  EXPECT_FALSE(model.within_host);
  const Link link = model.between_hosts.value_or(Link());
  EXPECT_EQ(std::tie(link.source, link.ranks, link.hosts, link.noise), std::tuple("s", 16, 2, 0.5));
  ASSERT_EQ(link.times.size(), 2U);
  EXPECT_EQ(std::tie(link.times[1].size_bytes, link.times[1].time_us), std::tuple(1e6, 90.5));
  for (const auto& [pattern, with, words] : {std::tuple{"1e6", "4", "ascend"},
                                             {"90.5", "-1", "0 or more, not -1"},
                                             {"16", "1", "at least 2 ranks"},
                                             {"between", "other", "neither"}}) {
    const std::string path = files.add(replaced(kModelFile, pattern, with));
    EXPECT_TRUE(throws<FileError>([&] { read_cost_model(path); }, {path, words}));
  }
}

/// An nccl-tests log of 4 ranks, whose in-place allreduce takes 10 us plus 1 ns per byte. Old logs have no `root`.
std::string nccl_log(int hosts, bool old, double bus_factor = 1.5) {
  std::string text =
      "# nThread 1 nGpus 1 minBytes 8 maxBytes 134217728 step: 8(factor) warmup iters: 5\n#\n# Using devices\n";
  for (int rank = 0; rank < 4; ++rank) {
    text += fmt::format("#  Rank {:2} {}Pid {} on node{} device {} [0x07] Some GPU\n", rank, old ? "" : "Group  0 ",
                        70 + rank, rank % hosts, rank);
  }
  text += "node0:70:70 [0] NCCL INFO 8 coll channels, 8 p2p channels\n#        out-of-place       in-place\n";
  text += fmt::format("# size count type redop {0} time algbw busbw {1} time algbw busbw {1}\n", old ? "" : "root",
                      old ? "error" : "#wrong");
  for (long size = 8; size <= 1 << 27; size *= 8) {
    const double time_us = 10 + (static_cast<double>(size) / 1e3);
    const double bandwidth = static_cast<double>(size) / time_us / 1e3;
    text +=
        fmt::format("{0} {1} float sum {2} {3:.3f} {5:.2f} {6:.2f} {7} {4:.3f} {5:.2f} {6:.2f} {7}\n", size, size / 4,
                    old ? "" : "-1", 1.02 * time_us, time_us, bandwidth, bandwidth * bus_factor, old ? "2e-07" : "N/A");
  }
  return text + "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : 0.7\n";
}

TEST(NcclLogs, GiveTheLinkThatTheyMeasured) {
  Files files;
  const std::string tagged = replaced("\n" + nccl_log(1, false), "\n", "\r\n[1,0]<stdout>: ");
  const std::string labelled = replaced("\n" + nccl_log(1, false), "\n", "\n 0: ");
  for (const std::string& text : {nccl_log(1, false), nccl_log(1, true), tagged, labelled}) {
    const Link link = read_cost_model(files.add(text)).within_host.value_or(Link());
    ASSERT_EQ(link.times.size(), 9U);
    EXPECT_EQ(link.ranks, 4);
    EXPECT_DOUBLE_EQ(link.times[3].time_us, 14.096);
    EXPECT_NEAR(link.noise, 0.02, 1e-3);
  }
  const CostModel two = read_cost_model(files.add(nccl_log(2, false)));
  EXPECT_FALSE(two.within_host);
  EXPECT_EQ(two.between_hosts.value_or(Link()).source, "nccl-tests with 4 ranks on 2 hosts");
}

TEST(NcclLogs, ThatWouldMisleadAreRejected) {
  Files files;
  const std::string log = nccl_log(1, false);
  for (const auto& [text, words] : {std::pair{nccl_log(1, false, 0.75), "not that of all_reduce_perf"},
                                    {replaced(log, "sum", "none"), "not that of all_reduce_perf"},
                                    {replaced(log, "#  Rank.*\n", ""), "Using devices"},
                                    {log.substr(0, log.find("\n32768")), "span enough sizes"},
                                    {"hello", "neither"}}) {
    const std::string path = files.add(text);
    EXPECT_TRUE(throws<FileError>([&] { read_cost_model(path); }, {words}));
  }
}

}  // namespace
}  // namespace gradsync::test
