#include "tools/cli/html/charts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "tools/cli/html/escape.hpp"
#include "tools/cli/tuning/figures.hpp"

namespace gradsync::cli {
namespace {

constexpr double kLeft = 70;
constexpr double kPlotWidth = 790;

std::string svg(std::string_view label, double height, std::string_view body) {
  return fmt::format(R"(<svg viewBox="0 0 1000 {}" role="img" aria-label="{}">{}</svg>)", height, label, body);
}

std::string text_at(double x, double y, std::string_view style, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" class="{}">{}</text>)", x, y, style, text);
}

std::string line_at(double x1, double y1, double x2, double y2, std::string_view style) {
  return fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" class="{}"/>)", x1, y1, x2, y2, style);
}

/// A tick spacing of 1, 2 or 5 times a power of ten that gives about eight ticks.
double tick_for(double range) {
  const double power = std::pow(10, std::floor(std::log10(range / 8)));
  const double rest = range / 8 / power;
  if (rest <= 2) return 2 * power;
  return (rest <= 5 ? 5 : 10) * power;
}

std::string names_on_hover(const Bucket& bucket, const std::vector<Parameter>& parameters) {
  constexpr std::size_t kFirst = 10;
  const std::vector<ParameterId>& ids = bucket.parameters;
  std::string names;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i == kFirst && ids.size() > kFirst + 2) {
      names += fmt::format("\n… {} more …", ids.size() - kFirst - 1);
      i = ids.size() - 1;
    }
    names += '\n' + escaped(parameters[ids[i]].name);
  }
  return names;
}

class TimelineChart {
 public:
  TimelineChart(std::span<const RankTimeline> ranks, const Plan& plan, const std::vector<Parameter>& parameters)
      : origin_us_(std::ranges::min(ranks, {}, &RankTimeline::begin_us).begin_us) {
    for (const RankTimeline& rank : ranks) {
      range_us_ =
          std::max(range_us_, rank.begin_us - origin_us_ + rank.statistics.backward_us + rank.statistics.exposed_us);
    }
    const double bottom = 6 + (kRowHeight * static_cast<double>(ranks.size()));
    for (int tick = 0; tick * tick_for(range_us_) <= range_us_; ++tick) {
      const double at_us = tick * tick_for(range_us_);
      body_ += line_at(x(at_us), 0, x(at_us), bottom, "grid") +
               text_at(x(at_us), bottom + 16, "middle", fmt::format("{:g} ms", at_us / 1e3));
    }
    for (const Bucket& bucket : plan.buckets) names_.push_back(names_on_hover(bucket, parameters));
    for (std::size_t row = 0; row < ranks.size(); ++row) add(ranks[row], 8 + (kRowHeight * static_cast<double>(row)));
    body_ = svg("Backward and the buckets of each rank, by time", bottom + 24, body_);
  }

  [[nodiscard]] const std::string& text() const { return body_; }

 private:
  static constexpr double kRowHeight = 54;
  static constexpr double kBarHeight = 18;

  [[nodiscard]] double x(double at_us) const { return kLeft + (kPlotWidth * at_us / range_us_); }

  void bar(double from_us, double to_us, double y, std::string_view style, std::string_view hover) {
    body_ += fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="{}" class="{}"><title>{}</title></rect>)",
                         x(from_us), y, std::max(2.5, x(to_us) - x(from_us)), kBarHeight, style, hover);
  }

  void add(const RankTimeline& rank, double y) {
    const StepStatistics& pass = rank.statistics;
    const double begin_us = rank.begin_us - origin_us_;
    const double end_us = begin_us + pass.backward_us;
    const std::string exposed = fmt::format("{:.2f} ms exposed", pass.exposed_us / 1e3);
    body_ += text_at(kLeft - 10, y + 24, "end", fmt::format("rank {}", rank.rank));
    bar(begin_us, end_us, y, "backward", fmt::format("backward: {:.2f} ms", pass.backward_us / 1e3));
    if (pass.exposed_us > 0) bar(end_us, end_us + pass.exposed_us, y, "exposed", exposed);
    body_ += text_at(x(end_us + pass.exposed_us) + 9, y + 13, "alarm", exposed);
    for (std::size_t index = 0; index < pass.buckets.size(); ++index) {
      const BucketTiming& bucket = pass.buckets[index];
      bar(begin_us + bucket.started_us, begin_us + bucket.done_us, y + kBarHeight + 2,
          index % 2 == 0 ? "bucket" : "bucket odd",
          fmt::format("bucket {}: {}\nready at {:.2f} ms, started at {:.2f}, done at {:.2f}{}", index,
                      format_bytes(static_cast<double>(bucket.size_bytes)), (begin_us + bucket.ready_us) / 1e3,
                      (begin_us + bucket.started_us) / 1e3, (begin_us + bucket.done_us) / 1e3, names_[index]));
      body_ += line_at(x(begin_us + bucket.ready_us), y, x(begin_us + bucket.ready_us), y + kBarHeight, "ready");
    }
  }

  double origin_us_;
  double range_us_ = 1;
  std::vector<std::string> names_;
  std::string body_;
};

}  // namespace

std::string timeline_chart(const std::vector<RankTimeline>& ranks, const Plan& plan,
                           const std::vector<Parameter>& parameters) {
  return TimelineChart(std::span(ranks).first(std::min(ranks.size(), kMaxChartedRanks)), plan, parameters).text();
}

std::string scaling_chart(const std::vector<Forecast>& forecasts) {
  constexpr double kTop = 24;
  constexpr double kBottom = 184;
  const auto x = [&](int ranks) { return kLeft + (kPlotWidth * std::log2(ranks) / std::log2(forecasts.back().ranks)); };
  const auto y = [](double efficiency) { return kBottom - ((kBottom - kTop) * efficiency); };
  std::string body;
  for (int percent = 0; percent <= 100; percent += 25) {
    const double level = y(percent / 100.0);
    body += line_at(kLeft, level, kLeft + kPlotWidth, level, "grid") +
            text_at(kLeft - 10, level + 4, "end", fmt::format("{}%", percent));
  }
  std::string points;
  std::string upper;
  std::string lower;
  std::string dots;
  for (const Forecast& forecast : forecasts) {
    const double at = x(forecast.ranks);
    const double level = y(forecast.prediction.efficiency);
    const auto [low, high] = forecast.range_of(&Prediction::efficiency);
    points += fmt::format("{:.1f},{:.1f} ", at, level);
    upper += fmt::format("{:.1f},{:.1f} ", at, y(high));
    lower.insert(0, fmt::format("{:.1f},{:.1f} ", at, y(low)));
    body += text_at(at, kBottom + 18, "middle", fmt::format("{}", fmt::group_digits(forecast.ranks)));
    dots += text_at(at, y(high) - 10, "middle", kEfficiencyPercent.likely(forecast));
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="4.5" class="{}"><title>{} ranks on {}: a step of {} ms, with {} exposed</title></circle>)",
        at, level, forecast.is_measured() ? "measured" : "estimated", forecast.ranks,
        counted(static_cast<std::uint64_t>(forecast.hosts), "host"), kStepMs.with_range(forecast),
        kExposedMs.likely(forecast));
  }
  body += fmt::format(R"(<polygon class="band" points="{}{}"/>)", upper, lower);
  body += text_at(kLeft + kPlotWidth + 36, kBottom + 18, "", "ranks");
  return svg("Predicted efficiency by the number of ranks", kBottom + 26,
             fmt::format(R"({}<polyline points="{}"/>{})", body, points, dots));
}

}  // namespace gradsync::cli
