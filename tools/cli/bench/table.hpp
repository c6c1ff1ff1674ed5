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
  /// busbw / algbw, as nccl-tests defines it.
  double bus_factor = 1;
  /// Wrong elements, summed over all ranks.
  std::uint64_t wrong = 0;
  Runs ours{};
  /// The name and times of the baseline without gradsync. `theirs` is empty if it does not support this case.
  std::string peer{};
  Runs theirs{};
};

/// Prints rows as they are added, or as JSON at the end. Only rank 0 prints.
class Table {
 public:
  Table(const BenchOptions& options, const ProcessGroup& group, int hosts);

  void add(Row row);
  /// Prints the end of the report, and returns whether all results were correct.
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
