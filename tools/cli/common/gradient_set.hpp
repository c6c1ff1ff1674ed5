#pragma once

#include <memory>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// One rank's gradients, written as a backward pass would write them.
///
/// Making up the values takes time that the recorded model did not spend, so a pass's values are written before its
/// clock starts. A bucket that left too early would then go unnoticed, so the start of each gradient can be withheld,
/// as NaN, until its last hook.
class GradientSet {
 public:
  /// For `inplace` and `staged`, gives each gradient an ordinary allocation of its own.
  GradientSet(const Memory& memory, const std::vector<Parameter>& parameters, Storage storage);

  /// The parameters as the Reducer needs them for this storage.
  [[nodiscard]] std::vector<Parameter> declare(std::vector<Parameter> parameters) const;
  /// For `views`, takes the addresses from the Reducer.
  void attach(const Reducer& reducer);

  /// Adds a pass's values. A gradient that the pass leaves out keeps its stale contents, which must not be sent.
  void write(const Addends& addends, bool withhold);
  /// Completes the gradient if this is its last firing in the pass, and returns the hook's argument.
  HookOptions fire(ParameterId id);
  /// The next values start from nothing.
  void end_window();

 private:
  static constexpr std::size_t kWithheldBytes = 64;

  struct Entry {
    Gradient gradient;
    std::shared_ptr<std::byte> owned{};
    bool written = false;
    /// Until the withheld part goes in; 0 if there is none.
    std::size_t firings_left = 0;
  };

  [[nodiscard]] std::byte* withheld(ParameterId id) const { return withheld_.get() + (id * kWithheldBytes); }
  [[nodiscard]] std::size_t withheld_bytes(ParameterId id) const;

  const Memory& memory_;
  Storage storage_;
  std::vector<Entry> entries_;
  std::shared_ptr<std::byte> withheld_;
};

}  // namespace gradsync::cli
