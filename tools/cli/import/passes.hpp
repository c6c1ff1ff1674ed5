#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// Messages about what the import assumed or left out. Each is printed once, however many files it applies to.
using Notices = std::set<std::string>;

struct ProfiledPass {
  struct Firing {
    std::uint32_t kind = 0;
    double at_us = 0;
  };

  std::vector<Firing> firings{};
  double forward_us = 0;
  double backward_us = 0;
  bool sync = true;
  /// Whether a reduce-scatter follows its first gradient.
  bool scatters = false;
  /// The total elements of the allreduces launched after this pass's first gradient.
  double reduced_elements = 0;
  /// The length of DDP's map of used parameters, which it reduces only with `find_unused_parameters`; or else 0.
  double mapped_parameters = 0;
  /// The time from the end of the pass's last allreduce to the end of its step: the optimizer and whatever follows.
  double after_us = 0;
};

/// The clock that a profile's times come from, ordered from least to most accurate.
enum class Times : std::uint8_t { none, host, device };
inline constexpr std::array kTimesNames{"none", "host", "device"};

struct Profile {
  std::string path;
  std::optional<int> rank{};
  std::optional<int> world_size{};
  Times times = Times::none;
  /// The passes of each ProfilerStep, by its number. A step with gradient accumulation has several.
  std::map<std::int64_t, std::vector<ProfiledPass>> steps{};
};

/// Groups a profile's gradient hooks into steps and backward passes. If there are none, throws `BadInput` with advice
/// on how to record them.
Profile find_passes(const std::string& path, Events events, Notices& notices);

}  // namespace gradsync::cli
