#pragma once

#include <memory>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"
#include "tools/cli/common/row_set.hpp"

namespace gradsync::cli {

/// One rank's gradient tensors, filled as a backward pass would fill them.
///
/// Generating values takes time that the recorded model did not spend, so a pass's values are written before timing
/// starts. That would hide a bucket that is launched too early. To catch that, the first bytes of each gradient can be
/// withheld: they hold NaN until the gradient's last hook.
class GradientSet {
 public:
  /// For `inplace` and `staged`, gives each gradient an ordinary allocation of its own.
  GradientSet(const Memory& memory, const std::vector<Parameter>& parameters, Storage storage);

  /// Returns the parameters to construct the Reducer with. For `inplace`, they get the gradients' addresses.
  [[nodiscard]] std::vector<Parameter> declare(std::vector<Parameter> parameters) const;
  /// For `views`, takes the addresses from the Reducer.
  void attach(const Reducer& reducer);

  /// Accumulates a pass's values. An unused gradient keeps its stale contents, which the Reducer must not send.
  void write(const Addends& addends, bool withhold);
  /// Call before each `mark_ready`, and pass the result to it. The last call of a pass writes the withheld bytes.
  HookOptions fire(ParameterId id);
  /// Ends gradient accumulation: the next `write` starts from zero.
  void end_window();

 private:
  static constexpr std::size_t kWithheldBytes = 64;

  struct Entry {
    Gradient gradient;
    std::shared_ptr<std::byte> owned{};
    bool written = false;
    /// The number of hooks until the withheld bytes are written, or 0 if none are withheld.
    std::size_t firings_left = 0;
    /// This is set if the gradient is sparse, in which case `gradient` is empty.
    std::optional<RowSet> sparse{};
  };

  [[nodiscard]] std::byte* withheld(ParameterId id) const { return withheld_.get() + (id * kWithheldBytes); }
  [[nodiscard]] std::size_t withheld_bytes(ParameterId id) const;

  const Memory& memory_;
  Storage storage_;
  std::vector<Entry> entries_;
  std::shared_ptr<std::byte> withheld_;
};

}  // namespace gradsync::cli
