#include <gtest/gtest.h>

#include <filesystem>

#include <gradsync/sharding.hpp>
#include <gradsync/trace.hpp>

#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

// Checkpoints depend on both rules, so these values must never change.
TEST(ShardRules, AreAsTheManualSays) {
  EXPECT_EQ(element_shard(1000, 4, 3).begin, 768U);
  EXPECT_EQ(element_shard(1000, 4, 3).count, 232U);
  const std::vector<Parameter> parameters{{"a", {10}},  {"b", {30}, DType::bf16},           {"c", {10}},
                                          {"d", {100}}, {.shape = {999}, .sparse_rows = 1}, {"e", {1}}};
  EXPECT_EQ(parameter_owners(parameters, 3), (std::vector{2, 1, 2, 0, -1, 1}));
  EXPECT_TRUE(throws<UsageError>([] { element_shard(1, 2, 2); }, {"no rank 2"}));
  EXPECT_TRUE(throws<UsageError>([] { parameter_owners({}, 0); }, {"world size"}));
}

TEST(ShardRules, NoRankOwnsMoreThanItsShareAndOneParameterOfARealModel) {
  int models = 0;
  for (const auto& file : std::filesystem::directory_iterator(GRADSYNC_TRACES_FOLDER)) {
    const std::vector<Parameter> parameters = read_trace({file.path()}).parameters;
    std::array<std::size_t, 8> owned_bytes{};
    std::array<std::size_t, 8> smallest_bytes{};
    smallest_bytes.fill(~std::size_t{0});
    std::size_t total_bytes = 0;
    for (ParameterId id = 0; const int owner : parameter_owners(parameters, 8)) {
      const std::size_t size_bytes = element_count(parameters[id]) * size_of(parameters[id].dtype);
      const auto rank = static_cast<std::size_t>(owner);
      owned_bytes.at(rank) += size_bytes;
      smallest_bytes.at(rank) = std::min(smallest_bytes.at(rank), size_bytes);
      total_bytes += size_bytes;
      ++id;
    }
    for (std::size_t rank = 0; rank < 8; ++rank)
      EXPECT_LE(owned_bytes.at(rank), (total_bytes / 8) + smallest_bytes.at(rank)) << file;
    ++models;
  }
  EXPECT_EQ(models, 6);
}

}  // namespace
}  // namespace gradsync::test
