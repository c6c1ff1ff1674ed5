// Writes a predicted figure with no more digits than are known.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <string>

#include "tools/cli/tuning/cluster.hpp"

namespace gradsync::cli {

/// One of a prediction's figures, and how it is shown.
struct Figure {
  double Prediction::* field;
  double factor = 1e-3;
  int decimals = 2;

  /// A figure has its decimals if the job's size has been measured. Otherwise it has at most three digits, or two if
  /// the costs are only assumed.
  [[nodiscard]] std::string text(const Forecast& forecast, double raw) const {
    const double value = raw * factor;
    if (forecast.is_measured() || value <= 0)
      return fmt::format("{:.{}f}", value, forecast.is_measured() ? decimals : 0);
    const int digits = forecast.is_assumed ? 2 : 3;
    const int last_place = std::max(static_cast<int>(std::floor(std::log10(value))) + 1 - digits, -decimals);
    const double unit = std::pow(10, last_place);
    return fmt::format("{:.{}f}", std::round(value / unit) * unit, std::max(-last_place, 0));
  }

  [[nodiscard]] std::string likely(const Forecast& forecast) const {
    return text(forecast, forecast.prediction.*field);
  }

  [[nodiscard]] std::string range(const Forecast& forecast) const {
    const auto [low, high] = forecast.range_of(field);
    return fmt::format("{} to {}", text(forecast, low), text(forecast, high));
  }

  /// Returns the likely value, and the range after it unless the job's size has been measured.
  [[nodiscard]] std::string with_range(const Forecast& forecast) const {
    return forecast.is_measured() ? likely(forecast) : fmt::format("{} ({})", likely(forecast), range(forecast));
  }
};

inline constexpr Figure kStepMs{&Prediction::step_us};
inline constexpr Figure kExposedMs{&Prediction::exposed_us};
inline constexpr Figure kCommunicationMs{&Prediction::communication_us};
inline constexpr Figure kGatherMs{&Prediction::gather_us};
inline constexpr Figure kEfficiencyPercent{&Prediction::efficiency, 100, 1};

}  // namespace gradsync::cli
