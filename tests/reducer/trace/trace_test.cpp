#include <zlib.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <regex>

#include <gradsync/trace.hpp>

#include "tests/support/files.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

const std::string header =
    R"({"format": "gradsync-trace", "version": 1, "name": "n", "later": [1], "parameters": [)"
    R"({"name": "w", "shape": [2, 3], "dtype": "bf16", "hooks": 2}, {"name": "b", "shape": [], "dtype": "f64"}]})"
    "\n";
const std::string first_line = R"({"step": 0, "ready": [[1, 5], [0, 7.5, ["-inf", 2]]]})"
                               "\n";
const std::string second_line =
    R"({"step": 1, "rank": 1, "sync": false, "forward_us": 3, "backward_us": 9, "ready": []})"
    "\n";

class Traces : public testing::Test {
 protected:
  std::string file(const std::string& text) { return files_.add(text); }

  std::string gzipped(const std::string& text) {
    std::string path = file("");
    gzFile out = gzopen(path.c_str(), "wb1");
    gzwrite(out, text.data(), static_cast<unsigned>(text.size()));
    gzclose(out);
    return path;
  }

  static void expect_the_example(const std::vector<std::string>& paths, std::size_t warnings = 0) {
    const Trace trace = read_trace(paths);
    EXPECT_EQ(trace.warnings.size(), warnings);
    ASSERT_EQ(trace.parameters.size(), 2U);
    EXPECT_EQ(trace.parameters[0].shape, (std::vector<std::int64_t>{2, 3}));
    EXPECT_TRUE(trace.parameters[0].dtype == DType::bf16 && trace.parameters[0].hooks == 2 &&
                trace.parameters[1].hooks == 1);
    ASSERT_EQ(trace.passes.size(), 2U);
    const TracePass& first = trace.passes[0];
    EXPECT_TRUE(first.sync && !first.rank && first.forward_us == 0 && first.backward_us == 7.5);
    ASSERT_EQ(first.ready.size(), 2U);
    EXPECT_EQ(first.ready[1].values, (std::vector{-HUGE_VAL, 2.0}));
    const TracePass& second = trace.passes[1];
    EXPECT_TRUE(!second.sync && second.rank == 1 && second.forward_us == 3 && second.backward_us == 9);
  }

  testing::AssertionResult rejected(const std::string& text, std::initializer_list<std::string_view> words) {
    return throws<FileError>([&] { read_trace({file(text)}); }, words);
  }

  static std::string header_with(const std::string& old, const std::string& replacement) {
    return std::string(header).replace(header.find(old), old.size(), replacement);
  }

 private:
  Files files_;
};

TEST_F(Traces, ReadTheSameHoweverTheyWereSaved) {
  const std::string clean = header + first_line + second_line;
  expect_the_example({file(clean)});
  expect_the_example({gzipped(clean)});
  expect_the_example({file("\xEF\xBB\xBF" + clean)});
  expect_the_example({file(std::regex_replace(clean, std::regex("\n"), "\r\n"))});
  expect_the_example({file("\n" + header + " \t\n" + first_line + "\n\n" + second_line + "\n")});
  expect_the_example({file(clean.substr(0, clean.size() - 1))});
  expect_the_example({file(header + second_line + first_line)});
  expect_the_example({file(header + second_line), gzipped(header + first_line)});
}

TEST_F(Traces, LoseOnlyALastLineThatIsCutShortAndSaySo) {
  const std::string last = R"({"step": 2, "ready": [[0, 1]]})";
  for (std::size_t kept = 1; kept < last.size(); ++kept) {
    expect_the_example({file(std::string(header).append(first_line).append(second_line).append(last, 0, kept))}, 1);
  }
}

TEST_F(Traces, WarnOfAWeightThatCannotCount) {
  EXPECT_EQ(read_trace({file(header + R"({"step": 0, "weight": 2, "ready": []})")}).warnings.size(), 1U);
}

TEST_F(Traces, AreRejectedWithFileLineAndCause) {
  EXPECT_TRUE(rejected("", {"file0:1", "empty"}));
  EXPECT_TRUE(rejected(first_line, {":1", "not a gradsync trace"}));
  EXPECT_TRUE(rejected("\xFF\xFE{", {":1", "UTF-16"}));
  EXPECT_TRUE(rejected(header_with("\"version\": 1", "\"version\": 3"), {":1", "version 3"}));
  EXPECT_TRUE(rejected(header_with("bf16", "fp8"), {":1", "parameters[0]", "fp8"}));
  EXPECT_TRUE(rejected(header_with("[2, 3]", "[2, -3]"), {":1", "dimension", "-3"}));
  EXPECT_TRUE(rejected(header_with("[2, 3]", "[4294967296, 4294967296]"), {":1", "2^44"}));
  EXPECT_TRUE(rejected(header_with("\"b\"", "\"w\""), {":1", "two parameters"}));
  EXPECT_TRUE(rejected(header + "{\"step\": 0,\n" + second_line, {":2", "not valid JSON"}));
  EXPECT_TRUE(rejected(header + "\n" + R"({"step": 0, "ready": [[2, 1]]})", {":3", "ready[0]", "from 0 to 1"}));
  EXPECT_TRUE(rejected(header + R"({"step": 0, "ready": [[0, -1]]})", {":2", "microseconds"}));
  EXPECT_TRUE(rejected(header + R"({"ready": []})", {":2", "\"step\" is missing"}));
  EXPECT_TRUE(rejected(header + R"({"step": 0 "ready": []})", {":2", "column", "after the key \"step\""}));
  EXPECT_TRUE(rejected(header_with("\"name\": \"n\"", "\"numbering\": \"by_rank\""), {":1", "\"numbering\""}));
  EXPECT_TRUE(rejected(header + first_line + first_line, {":3", "already", ":2"}));
  EXPECT_TRUE(rejected(header + first_line + header, {":3", "second header"}));
  EXPECT_TRUE(throws<FileError>([] { read_trace({"/nonexistent/trace"}); }, {"/nonexistent/trace", "No such file"}));
  EXPECT_TRUE(throws<FileError>([&] { read_trace({file(header), file(header_with("[2, 3]", "[3, 2]"))}); },
                                {"differs", "\"w\""}));
}

TEST_F(Traces, OfVersionTwoSayWhichRowsASparseGradientHas) {
  const auto trace = [](int version, const std::string& ready) {
    return R"({"format": "gradsync-trace", "version": )" + std::to_string(version) +
           R"(, "parameters": [{"name": "t", "shape": [9, 2], "dtype": "f32", "sparse_rows": 3}]})" + "\n" +
           R"({"step": 0, "ready": [)" + ready + "]}";
  };
  const std::vector<TraceFiring> ready =
      read_trace({file(trace(2, "[0, 1, 5, [8, 8]], [0, 2, null, 1]"))}).passes[0].ready;
  EXPECT_EQ(ready[0].rows, (std::vector<std::int64_t>{8, 8}));
  EXPECT_EQ(std::pair(ready[0].row_count, ready[1].row_count), std::pair(2UL, 1UL));
  EXPECT_EQ(read_trace({file(trace(1, "[0, 1]"))}).parameters[0].sparse_rows, 0U);
  EXPECT_TRUE(rejected(trace(1, "[0, 1, null, 1]"), {":2", "\"version\": 2"}));
  EXPECT_TRUE(rejected(trace(2, "[0, 1]"), {":2", "is sparse"}));
  EXPECT_TRUE(rejected(trace(2, "[0, 1, null, [9]]"), {":2", "a row", "from 0 to 8"}));
  EXPECT_TRUE(rejected(trace(2, "[0, 1, null, 4]"), {":2", "number of rows", "from 0 to 3"}));
}

TEST_F(Traces, PastALimitAreRejected) {
  EXPECT_TRUE(rejected(header + std::string(1'000'000, '['), {":2", "nested", "limit"}));
  EXPECT_TRUE(rejected(header + R"({"step": 0, "rank": 1048576, "ready": []})", {":2", "rank", "1048575"}));
  EXPECT_TRUE(throws<FileError>([&] { read_trace({gzipped(header + std::string(65 << 20, ' '))}); }, {":2", "64 MiB"}));
}

}  // namespace
}  // namespace gradsync::test
