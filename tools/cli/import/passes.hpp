#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// What an import has had to decide or leave out. The same words are said once, however many files they fit.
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
  /// Of the allreduces that the profile has from this pass's first gradient on.
  double reduced_elements = 0;
  /// The length of DDP's map of used parameters, which it reduces only with `find_unused_parameters`; or else 0.
  double mapped_parameters = 0;
  /// From the end of its last allreduce to that of its step: the optimiser, and whatever else follows.
  double after_us = 0;
};

/// Whose times they are, from the worst to the best.
enum class Times : std::uint8_t { none, host, device };
inline constexpr std::array kTimesNames{"none", "host", "device"};

struct Profile {
  std::string path;
  std::optional<int> rank{};
  std::optional<int> world_size{};
  Times times = Times::none;
  /// By the profiler's number. A step has several passes if it accumulates.
  std::map<std::int64_t, std::vector<ProfiledPass>> steps{};
};

/// Finds the backward passes. There is at least one, or else it throws `BadInput` with how to record them.
Profile find_passes(const std::string& path, Events events, Notices& notices);

}  // namespace gradsync::cli
