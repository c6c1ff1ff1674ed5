#pragma once

#include <string>
#include <vector>

#include <gradsync/parameter.hpp>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/import/passes.hpp"

namespace gradsync::cli {

/// Profiles put together as one trace.
///
/// A profile does not say which parameter a gradient belongs to. The n-th gradient of a shape and type in one pass is
/// taken to be the n-th in every other, which with a steady order is its position.
class Recording {
 public:
  /// There is at least one profile. Throws `BadInput` if they do not belong together.
  Recording(std::vector<Profile> profiles, const TensorKinds& kinds, Notices& notices);

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::size_t ranks() const { return ranks_.size(); }
  [[nodiscard]] std::size_t steps() const { return ranks_[0].steps.size(); }
  [[nodiscard]] Times times() const { return times_; }

  void write(const std::string& name, const OutputFile::Append& append) const;

 private:
  void group_by_rank(std::vector<Profile> profiles, Notices& notices);
  void keep_common_steps(Notices& notices);
  /// From here on a firing's `kind` is its parameter's position in backward.
  void identify_parameters(const TensorKinds& kinds);
  void check_passes(Notices& notices);
  /// The ranks leave an allreduce together, so one that then takes longer to end its step begins the next one late.
  void carry_lateness();

  std::vector<Profile> ranks_;
  std::vector<Parameter> parameters_;
  Times times_ = Times::device;
  bool has_unused_ = false;
};

}  // namespace gradsync::cli
