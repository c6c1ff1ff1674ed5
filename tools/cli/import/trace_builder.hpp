#pragma once

#include <string>
#include <vector>

#include <gradsync/parameter.hpp>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/import/passes.hpp"

namespace gradsync::cli {

/// Merges the profiles of one run into a trace.
///
/// A profile does not say which parameter a gradient belongs to. So the n-th gradient of a given shape and dtype is
/// taken to be the same parameter in every pass, which is right if the hook order is stable. The ranks' clocks are
/// never compared: steps are matched by number, and each pass's times are relative to its own start.
class TraceBuilder {
 public:
  /// Needs at least one profile. Throws `BadInput` if the profiles are not from one run.
  TraceBuilder(std::vector<Profile> profiles, const TensorKinds& kinds, Notices& notices);

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::size_t ranks() const { return ranks_.size(); }
  [[nodiscard]] std::size_t steps() const { return ranks_[0].steps.size(); }
  [[nodiscard]] Times times() const { return times_; }

  void write(const std::string& name, const OutputFile::Append& append) const;

 private:
  void group_by_rank(std::vector<Profile> profiles, Notices& notices);
  void keep_common_steps(Notices& notices);
  /// Creates the parameters, and replaces each firing's `kind` with its parameter's position in backward order.
  void identify_parameters(const TensorKinds& kinds);
  void check_passes(Notices& notices);
  /// All ranks finish an allreduce together, so a rank that then takes longer to end its step starts the next one late.
  /// This adds that delay to its next forward time.
  void carry_over_delays();

  std::vector<Profile> ranks_;
  std::vector<Parameter> parameters_;
  Times times_ = Times::device;
  bool has_unused_ = false;
};

}  // namespace gradsync::cli
