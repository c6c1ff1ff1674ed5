#include "tools/cli/import/trace_builder.hpp"

#include <fmt/format.h>

#include <algorithm>

#include <ranges>

#include <gradsync/error.hpp>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/report_json.hpp"

namespace gradsync::cli {
namespace {

// These limits ensure that `read_trace` accepts the result.
constexpr std::size_t kMaxParameters = 500'000;
constexpr std::size_t kMaxPasses = 4'000'000;
constexpr std::size_t kMaxFirings = 40'000'000;
constexpr double kMaxElements = 0x1p44;
constexpr double kDayUs = 86'400e6;

auto passes_in(auto& profile) { return profile.steps | std::views::values | std::views::join; }

/// Assigns ranks to files that name none. If all start at different steps they are one rank's, and otherwise each is a
/// separate rank.
void number_ranks(std::vector<Profile>& profiles, Notices& notices) {
  const auto has_rank = [](const Profile& profile) { return profile.rank.has_value(); };
  const auto nameless = std::ranges::find_if_not(profiles, has_rank);
  if (nameless == profiles.end()) return;
  if (const auto named = std::ranges::find_if(profiles, has_rank); named != profiles.end()) {
    throw BadInput(
        fmt::format("{}: it names no rank, but {} does, so they are not of one run", nameless->path, named->path));
  }
  std::set<std::int64_t> first_steps;
  for (const Profile& profile : profiles) first_steps.insert(profile.steps.begin()->first);
  const bool one_rank = first_steps.size() == profiles.size();
  for (std::size_t i = 0; i < profiles.size(); ++i) profiles[i].rank = one_rank ? 0 : static_cast<int>(i);
  if (profiles.size() == 1) return;
  notices.insert(one_rank
                     ? "the files name no rank and have different steps, so they are taken as one rank's"
                     : "the files name no rank, so they are numbered from 0 in the order given, or of their names");
}

}  // namespace

TraceBuilder::TraceBuilder(std::vector<Profile> profiles, const TensorKinds& kinds, Notices& notices) {
  for (const Profile& profile : profiles) times_ = std::min(times_, profile.times);
  if (times_ == Times::none) notices.insert("an execution trace has order and shapes but no times, so all times are 0");
  if (times_ == Times::host) {
    notices.insert(
        "there are no kernels, so the times are the host's; for a model on a GPU, profile ProfilerActivity.CUDA too");
  }
  group_by_rank(std::move(profiles), notices);
  keep_common_steps(notices);
  carry_over_delays();
  identify_parameters(kinds);
  check_passes(notices);
}

void TraceBuilder::group_by_rank(std::vector<Profile> profiles, Notices& notices) {
  number_ranks(profiles, notices);
  std::ranges::stable_sort(profiles, {}, &Profile::rank);
  std::vector<int> numbers;
  for (Profile& profile : profiles) {
    if (!ranks_.empty() && profile.world_size != ranks_[0].world_size) {
      throw BadInput(
          fmt::format("{}: it is of a run with another number of ranks than {}", profile.path, ranks_[0].path));
    }
    if (ranks_.empty() || ranks_.back().rank != profile.rank) {
      numbers.push_back(profile.rank.value_or(0));
      ranks_.push_back(std::move(profile));
      continue;
    }
    ranks_.back().steps.merge(profile.steps);
    if (profile.steps.empty()) continue;
    throw BadInput(fmt::format("{}: step {} of rank {} is in {} too; give the files of one run", profile.path,
                               profile.steps.begin()->first, numbers.back(), ranks_.back().path));
  }
  const int world_size = std::max(ranks_[0].world_size.value_or(0), numbers.back() + 1);
  if (std::cmp_equal(world_size, numbers.size())) return;
  notices.insert(numbers.size() == 1
                     ? fmt::format("this is rank {} of {} alone, so it is written without a rank, for all to play",
                                   numbers[0], world_size)
                     : fmt::format("only {} of the {} ranks are here, so ranks {} are renumbered from 0",
                                   numbers.size(), world_size, fmt::join(numbers, ", ")));
}

void TraceBuilder::keep_common_steps(Notices& notices) {
  std::set<std::int64_t> common;
  for (const auto& [number, passes] : ranks_[0].steps) {
    const auto has_it = [&, key = number, count = passes.size()](const Profile& rank) {
      return rank.steps.contains(key) && rank.steps.at(key).size() == count;
    };
    if (std::ranges::all_of(ranks_, has_it)) common.insert(number);
  }
  if (common.empty()) {
    throw BadInput(ranks_[0].path +
                   ": no step of it is in the other ranks' files; profile the same steps on all, or import one file");
  }
  for (Profile& rank : ranks_) {
    if (std::erase_if(rank.steps, [&](const auto& step) { return !common.contains(step.first); }) > 0) {
      notices.insert("steps that not every rank has were left out");
    }
  }
  if (std::ranges::none_of(passes_in(ranks_[0]), &ProfiledPass::sync))
    ranks_[0].steps.rbegin()->second.back().sync = true;
}

void TraceBuilder::carry_over_delays() {
  for (const auto& [number, passes] : ranks_[0].steps) {
    const auto next = ranks_[0].steps.upper_bound(number);
    if (next == ranks_[0].steps.end() || next->first - 1 != number) continue;
    const auto after_us = [key = number](const Profile& rank) { return rank.steps.at(key).back().after_us; };
    const double min_us = std::ranges::min(ranks_ | std::views::transform(after_us));
    for (Profile& rank : ranks_) rank.steps.at(next->first).front().forward_us += after_us(rank) - min_us;
  }
}

void TraceBuilder::identify_parameters(const TensorKinds& kinds) {
  std::vector<const Tensor*> tensors(kinds.size());
  for (const auto& [tensor, kind] : kinds) tensors[kind] = &tensor;
  std::vector<std::vector<std::uint32_t>> positions(kinds.size());
  std::set<std::string> names;
  for (Profile& rank : ranks_) {
    for (ProfiledPass& pass : passes_in(rank)) {
      std::map<std::uint32_t, std::size_t> seen;
      for (ProfiledPass::Firing& firing : pass.firings) {
        const std::size_t nth = seen[firing.kind]++;
        if (nth == positions[firing.kind].size()) {
          if (parameters_.size() == kMaxParameters) {
            throw BadInput(fmt::format("{}: it has more gradients than the limit of {}", rank.path, kMaxParameters));
          }
          positions[firing.kind].push_back(static_cast<std::uint32_t>(parameters_.size()));
          const auto& [shape, dtype, name] = *tensors[firing.kind];
          const bool has_name = !name.empty() && names.insert(name).second;
          parameters_.push_back({has_name ? name : fmt::format("gradient.{}", parameters_.size()), shape, dtype});
        }
        firing.kind = positions[firing.kind][nth];
      }
    }
  }
  std::ranges::reverse(parameters_);
}

void TraceBuilder::check_passes(Notices& notices) {
  double elements = 0;
  for (const Parameter& parameter : parameters_) {
    double count = 1;
    for (const std::int64_t extent : parameter.shape)
      count = std::min(count * static_cast<double>(extent), 2 * kMaxElements);
    elements += count;
  }
  if (elements > kMaxElements)
    throw BadInput(ranks_[0].path + ": its gradients have more elements than the limit of 2^44");

  std::size_t passes = 0;
  std::size_t firings = 0;
  for (const Profile& rank : ranks_) {
    std::size_t max_gradients = 0;
    for (const ProfiledPass& pass : passes_in(rank)) {
      if (std::max(pass.forward_us, pass.backward_us) > kDayUs)
        throw BadInput(rank.path + ": a pass takes more than the limit of a day");
      firings += pass.firings.size();
      if (++passes > kMaxPasses || firings > kMaxFirings) {
        throw BadInput(rank.path + ": there are more passes than a trace can hold; profile fewer steps");
      }
      max_gradients = std::max(max_gradients, pass.firings.size());
      has_unused_ = has_unused_ || pass.firings.size() < parameters_.size();
    }
    if (ranks_.size() > 1 && 3 * max_gradients < 2 * parameters_.size()) {
      throw BadInput(
          fmt::format("{}: its passes have at most {} of the {} gradients that the files have between them, so these "
                      "are not replicas of one model; import one stage or one file at a time",
                      rank.path, max_gradients, parameters_.size()));
    }
  }
  if (has_unused_) {
    notices.insert(
        "not every pass has every gradient, so find_unused_parameters is set; of equal shapes, the later ones count as "
        "unused");
  }
  const ProfiledPass& last = ranks_[0].steps.rbegin()->second.back();
  if (last.mapped_parameters > static_cast<double>(parameters_.size())) {
    notices.insert(
        fmt::format("the run had find_unused_parameters and {:.0f} parameters, but only {} can be told apart; the "
                    "others are unused in every pass, or take turns with one of their shape",
                    last.mapped_parameters, parameters_.size()));
  }
  has_unused_ = has_unused_ || last.mapped_parameters == static_cast<double>(parameters_.size());
  if (last.reduced_elements > 0 && last.reduced_elements != elements) {
    notices.insert(
        fmt::format("the gradients have {:.0f} elements, but the allreduces that follow them have {:.0f}; the trace "
                    "has the gradients",
                    elements, last.reduced_elements));
  }
}

void TraceBuilder::write(const std::string& name, const OutputFile::Append& append) const {
  Json header{{"format", "gradsync-trace"},
              {"version", 1},
              {"name", name},
              {"source", fmt::format("imported from a PyTorch profile; times: {}",
                                     kTimesNames.at(static_cast<std::size_t>(times_)))},
              {"find_unused_parameters", has_unused_}};
  for (const Parameter& parameter : parameters_) {
    header["parameters"].push_back(
        {{"name", parameter.name}, {"shape", parameter.shape}, {"dtype", name_of(parameter.dtype)}});
  }
  append(json_text(header) + '\n');

  std::size_t written = 0;
  for (const auto& [number, passes] : ranks_[0].steps) {
    for (std::size_t part = 0; part < passes.size(); ++part, ++written) {
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        const ProfiledPass& pass = ranks_[rank].steps.at(number)[part];
        std::string line = fmt::format(R"({{"step":{},{}{}"forward_us":{:.1f},"backward_us":{:.1f},"ready":[)", written,
                                       ranks_.size() > 1 ? fmt::format(R"("rank":{},)", rank) : "",
                                       passes[part].sync ? "" : R"("sync":false,)", pass.forward_us, pass.backward_us);
        for (const auto& [position, at_us] : pass.firings)
          line += fmt::format("[{},{:.1f}],", parameters_.size() - 1 - position, at_us);
        line.back() = ']';
        append(line + "}\n");
      }
    }
  }
}

}  // namespace gradsync::cli
