#pragma once

#include <vector>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/replay/options.hpp"
#include "tools/cli/replay/step_log.hpp"

namespace gradsync::cli {

/// Writes the Perfetto trace of `replay --timeline` and the HTML page of `replay --report`.
class TimelineFiles {
 public:
  /// Throws `BadInput` if either path is not writable.
  TimelineFiles(const ReplayOptions& options, const Trace& trace);

  void write(const std::vector<MeasuredStep>& steps, std::string_view backend) const;

 private:
  void write_report(const MeasuredStep& step, std::string_view backend) const;

  const ReplayOptions& options_;
  const Trace& trace_;
  OutputFile timeline_;
  OutputFile report_;
};

}  // namespace gradsync::cli
