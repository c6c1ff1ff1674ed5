// What `bench` prints.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/cli/bench/options.hpp"
#include "tools/cli/common/progress.hpp"

namespace gradsync::cli {

/// The microseconds that one call took on the slowest rank, in each run.
using Runs = std::vector<double>;

struct Row {
  std::string what;
  std::size_t size_bytes = 0;
  std::size_t count = 0;
  DType dtype = DType::f32;
  /// What turns the algorithm's bandwidth into the bus's, as in nccl-tests.
  double bus_factor = 1;
  /// Elements, over all ranks.
  std::uint64_t wrong = 0;
  Runs ours{};
  /// `theirs` is empty if the peer cannot do this.
  std::string peer{};
  Runs theirs{};
};

/// Prints rows as they come, or as JSON at the end. Only rank 0's says anything.
class Table {
 public:
  Table(const BenchOptions& options, const ProcessGroup& group, int hosts);

  void add(Row row);
  /// Returns whether nothing was wrong.
  [[nodiscard]] bool finish() const;

 private:
  void print_json(std::uint64_t wrong) const;

  const BenchOptions& options_;
  const ProcessGroup& group_;
  int hosts_;
  bool prints_rows_;
  Progress progress_;
  std::vector<Row> rows_;
};

}  // namespace gradsync::cli
