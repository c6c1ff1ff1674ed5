// Checks that the serial reference, which `replay` and `bench` rely on, detects wrong elements.
#include <cmath>
#include <set>

#include "tests/support/numbers.hpp"
#include "tools/cli/common/serial_reference.hpp"

namespace gradsync::test {
namespace {

TEST(ReplayChecker, FindsEachWrongElement) {
  const Values first{1, 8, HUGE_VAL, 3};
  const Values second{3, -2, 1, std::nan("")};
  const std::array<cli::Addend, 2> addends{{{first}, {second}}};
  const std::array<std::span<const cli::Addend>, 2> by_rank{std::span(addends).first(1), std::span(addends).last(1)};
  for (const DType dtype : kFloats) {
    const auto wrong = [&](const Values& result, bool exact) {
      auto bytes = encode(result, dtype);
      return cli::compare({bytes.data(), 0, result.size(), dtype}, by_rank, exact).wrong;
    };
    for (const bool exact : {true, false}) {
      EXPECT_EQ(wrong({2, 3, HUGE_VAL, std::nan(""), 2}, exact), 0U);
      EXPECT_EQ(wrong({2, 3.5, HUGE_VAL, std::nan(""), std::nan("")}, exact), 2U);
      EXPECT_EQ(wrong({2, 3, 60000, 0, 2}, exact), 2U);
    }
    const double one_step = std::array{0x1p-51, 0x1p-22, 0x1p-9, 0x1p-6}.at(static_cast<std::size_t>(dtype));
    EXPECT_EQ(wrong({2 + one_step}, true), 1U);
    EXPECT_EQ(wrong({2 + one_step}, false), 0U);
  }
}

TEST(ReplayChecker, HoldsANarrowWireAndSparseRowsToTheirBounds) {
  const Values given{63, 0};
  const TraceFiring firing{.row_count = 2, .rows = {4, 4}};
  const cli::Addend addend{given, 0, &firing};
  const std::array<std::span<const cli::Addend>, 2> by_rank{std::span(&addend, 1), std::span(&addend, 1)};
  const auto wrong = [&](const Values& result, DType wire) {
    auto bytes = encode(result, DType::f32);
    return cli::compare({bytes.data(), 0, result.size()}, by_rank, true, {}, wire).wrong;
  };
  EXPECT_EQ(wrong({62.1, 0.9}, DType::i8), 0U);
  EXPECT_EQ(wrong({61.9, std::nan("")}, DType::i8), 2U);
  EXPECT_EQ(wrong({62.1, 0.9}, DType::bf16), 1U);

  const auto wrong_rows = [&](const std::vector<std::int64_t>& indices, const Values& values) {
    return cli::compare_rows({.shape = {9, 2}, .sparse_rows = 2}, indices, encode(values, DType::f32).data(), by_rank,
                             {})
        .wrong;
  };
  EXPECT_EQ(wrong_rows({4}, {126, 0}), 0U);
  EXPECT_EQ(wrong_rows({4}, {63, 0}), 1U);
  EXPECT_EQ(wrong_rows({3}, {126, 0}), 2U);
  EXPECT_EQ(wrong_rows({4, 5}, {126, 0, 0, 0}), 2U);
}

TEST(ReplayChecker, MadeUpValuesDifferByStepRankParameterAndElement) {
  const TracePass pass{.ready = {{0}, {1}}};
  std::set<Values> seen;
  for (const auto& [step, rank] : {std::pair{0U, 0}, {1U, 0}, {0U, 1}}) {
    cli::Addends addends(2);
    cli::collect_addends(pass, step, rank, addends);
    for (const auto& of_parameter : addends) {
      for (const std::size_t begin : {0U, 8U}) {
        std::vector<std::byte> bytes(8 * sizeof(float));
        cli::accumulate({bytes.data(), begin, 8}, of_parameter, true);
        EXPECT_TRUE(seen.insert(decode(bytes, DType::f32)).second);
      }
    }
  }
}

}  // namespace
}  // namespace gradsync::test
