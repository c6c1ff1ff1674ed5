#include "tools/cli/import/passes.hpp"

#include <algorithm>
#include <ranges>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/import/checkpoints.hpp"
#include "tools/cli/import/device_clock.hpp"
#include "tools/cli/import/event_lookup.hpp"

namespace gradsync::cli {
namespace {

using Span = Events::Span;
using HookSpans = std::ranges::subrange<std::deque<Span>::const_iterator>;

class PassFinder {
 public:
  PassFinder(Events events, Notices& notices) : events_(std::move(events)), notices_(notices), clock_(events_) {
    std::ranges::stable_sort(events_.hooks, {}, &Span::begin);
    std::ranges::sort(events_.nodes, {}, &Span::begin);
    std::ranges::sort(events_.allreduces, {}, &Events::Allreduce::at);
    std::ranges::sort(events_.pass_marks);
    std::ranges::sort(events_.broadcast_waits, {}, &Span::begin);
    std::ranges::sort(events_.allreduce_ends);
    for (const Events::NcclCall& call : events_.nccl_calls) {
      if (call.collective == Events::Collective::reduce_scatter) reduce_scatters_.push_back(call.span.begin);
    }
    drop_checkpoint_inputs(events_);
    if (!events_.checkpoints.empty()) {
      notices_.insert(
          "the inputs of reentrant checkpoints get gradients too; they were found by their shapes and left out");
    }
    // Checkpointing runs forward passes inside backward.
    auto node = events_.nodes.begin();
    double backward_until = -kNever;
    std::erase_if(events_.pass_marks, [&](double at) {
      for (; node != events_.nodes.end() && node->begin <= at; ++node)
        backward_until = std::max(backward_until, node->end);
      return at < backward_until;
    });
  }

  Profile find(const std::string& path) {
    Profile profile{path, events_.rank, events_.world_size, clock_.has_device_times() ? Times::device : Times::host};
    if (events_.is_execution_trace) profile.times = Times::none;
    std::size_t placed = 0;
    for (const Events::Step& step : steps()) {
      const HookSpans hooks = between(events_.hooks, step.begin, step.end, &Span::begin);
      if (hooks.empty()) continue;
      if (!profile.steps.emplace(step.number, passes_of(step, hooks)).second) {
        throw BadInput(
            fmt::format("{}: it has ProfilerStep#{} twice; is it several ranks' profiles merged?", path, step.number));
      }
      placed += hooks.size();
    }
    if (placed == 0) {
      throw BadInput(path +
                     ": no gradient lies inside a ProfilerStep; call the profiler's step() after each iteration");
    }
    if (placed < events_.hooks.size()) notices_.insert("gradients outside every ProfilerStep were left out");
    choose_sync(profile);
    note_sharding(profile);
    return profile;
  }

 private:
  void note_sharding(const Profile& profile) {
    auto passes = profile.steps | std::views::values | std::views::join;
    if (events_.is_fsdp) {
      notices_.insert(
          "this is a profile of FSDP, and not of DDP: its times include waiting for the parameters' allgathers, and "
          "FSDP1 has one flat gradient for each wrapped module. --sharded comes nearest to its communication");
    } else if (std::ranges::any_of(passes, &ProfiledPass::scatters)) {
      notices_.insert(
          "backward launches reduce-scatters, so this is a profile of FSDP, ZeRO or tensor parallelism, and not of "
          "plain DDP; its times include waiting for their collectives");
    }
  }

  /// Returns the profile's steps, sorted and without overlap.
  std::deque<Events::Step> steps() {
    std::deque<Events::Step> all = std::move(events_.steps);
    std::ranges::sort(all, {}, &Events::Step::begin);
    for (std::size_t i = 0; i < all.size(); ++i) {
      const double next = i + 1 < all.size() ? all[i + 1].begin : kNever;
      all[i].end = events_.is_execution_trace ? next : std::min(all[i].end, next);
    }
    if (!all.empty()) return all;

    notices_.insert(fmt::format(
        "there is no ProfilerStep, so {}; to mark the steps, give the profiler a schedule and call its step()",
        events_.optimizer_ends.empty() ? "the whole profile is taken as one step"
                                       : "each Optimizer.step is taken to end one"));
    std::ranges::sort(events_.optimizer_ends);
    events_.optimizer_ends.push_back(kNever);
    for (const double end : events_.optimizer_ends) {
      all.push_back({all.empty() ? -kNever : all.back().end, end, static_cast<std::int64_t>(all.size())});
    }
    return all;
  }

  /// Splits a step into passes at the pass marks, if each part has at least two thirds of its tensor kinds in common
  /// with the previous part. That indicates gradient accumulation. Otherwise the step is a single pass.
  std::vector<ProfiledPass> passes_of(const Events::Step& step, HookSpans hooks) {
    std::vector<double> begins{step.begin};
    for (auto hook = hooks.begin(); hook + 1 != hooks.end(); ++hook) {
      const auto marks = between(events_.pass_marks, hook->end, hook[1].begin, std::identity());
      if (!marks.empty() && marks.front() > hook->begin) begins.push_back(marks.front());
    }
    begins.push_back(step.end);
    const auto kinds_of = [&](std::size_t part) {
      std::vector<std::uint32_t> kinds;
      for (const Span& hook : between(hooks, begins[part], begins[part + 1], &Span::begin)) kinds.push_back(hook.kind);
      std::ranges::sort(kinds);
      return kinds;
    };
    bool alike = true;
    for (std::size_t part = 1; part + 1 < begins.size() && alike; ++part) {
      const std::vector<std::uint32_t> own = kinds_of(part);
      const std::vector<std::uint32_t> before = kinds_of(part - 1);
      std::vector<std::uint32_t> both;
      std::ranges::set_intersection(own, before, std::back_inserter(both));
      alike = 3 * both.size() >= 2 * std::max(own.size(), before.size());
    }
    if (begins.size() > 2) {
      notices_.insert(
          alike ? "a step has several backward passes with much the same shapes, which are taken as passes of one model"
                : "a step has several backward passes with different shapes, which are taken together as one");
    }
    if (!alike) begins = {step.begin, step.end};

    std::vector<ProfiledPass> passes;
    for (std::size_t part = 0; part + 1 < begins.size(); ++part)
      passes.push_back(pass_of(begins[part], begins[part + 1]));
    return passes;
  }

  /// The autograd node that contains the hook. It also covers DDP's copy of the gradient into its bucket.
  [[nodiscard]] Span node_around(const Span& hook) const {
    const auto after = std::ranges::upper_bound(events_.nodes, hook.begin, {}, &Span::begin);
    auto node = std::make_reverse_iterator(after);
    for (std::size_t searched = 0; node != events_.nodes.rend() && searched < kMaxEventsSearched; ++node, ++searched) {
      if (node->thread == hook.thread && node->end >= hook.begin) return *node;
    }
    return hook;
  }

  [[nodiscard]] ProfiledPass pass_of(double begin, double end) const {
    const HookSpans hooks = between(events_.hooks, begin, end, &Span::begin);
    const auto nodes = between(events_.nodes, begin, end, &Span::begin);
    const double host_begin = std::min(hooks.front().begin, nodes.empty() ? kNever : nodes.front().begin);
    double host_end = hooks.back().end;
    for (const Span& node : nodes) host_end = std::max(host_end, node.end);

    ProfiledPass pass;
    const double origin = clock_.caught_up(host_begin);
    for (const Span& hook : hooks) {
      const double ready = clock_.has_device_times() ? clock_.end_of(node_around(hook)) : hook.end;
      pass.backward_us = std::max(pass.backward_us, events_.is_execution_trace ? 0 : ready - origin);
      pass.firings.push_back({hook.kind, pass.backward_us});
    }
    if (!events_.is_execution_trace) {
      pass.backward_us = std::max(pass.backward_us, clock_.caught_up(host_end) - origin);
      pass.forward_us = begin > -kNever ? origin - clock_.caught_up(begin) : 0;
      // DDP starts forward by broadcasting its buffers. Time spent there is waiting for a straggler, not compute.
      for (const Span& wait : between(events_.broadcast_waits, begin, origin, &Span::begin)) {
        const double waited_us = std::min(wait.end, origin) - std::max(wait.begin, clock_.caught_up(begin));
        pass.forward_us = std::max(0.0, pass.forward_us - std::max(0.0, waited_us));
      }
      const double done = clock_.caught_up(end);
      if (const auto ends = between(events_.allreduce_ends, origin, done, std::identity());
          !ends.empty() && end < kNever) {
        pass.after_us = std::max(0.0, done - std::max(ends.back(), origin + pass.backward_us));
      }
    }
    const auto allreduces = between(events_.allreduces, hooks.front().begin, end, &Events::Allreduce::at);
    for (const Events::Allreduce& allreduce : allreduces) {
      const bool is_map = allreduce.is_map && allreduce.elements >= static_cast<double>(hooks.size());
      (is_map ? pass.mapped_parameters : pass.reduced_elements) += allreduce.elements;
    }
    pass.sync = !allreduces.empty() && (events_.is_execution_trace || allreduces.front().at <= host_end);
    pass.scatters = !between(reduce_scatters_, hooks.front().begin, end, std::identity()).empty();
    pass.sync = pass.sync || (events_.is_fsdp && pass.scatters);
    return pass;
  }

  /// A pass is synchronised if an allreduce, or FSDP's reduce-scatter, was launched during it. If the profile has no
  /// such pass, the last pass of each step is taken as synchronised.
  void choose_sync(Profile& profile) {
    auto passes = profile.steps | std::views::values | std::views::join;
    if (std::ranges::none_of(passes, &ProfiledPass::sync)) {
      for (auto& [number, step] : profile.steps) step.back().sync = true;
    }
    if (!std::ranges::all_of(passes, &ProfiledPass::sync)) {
      notices_.insert("some passes launch no allreduce, and are written as only accumulating");
    }
  }

  Events events_;
  Notices& notices_;
  DeviceClock clock_;
  /// The host's launch time of each reduce-scatter.
  std::deque<double> reduce_scatters_;
};

}  // namespace

Profile find_passes(const std::string& path, Events events, Notices& notices) {
  const char* kind = events.is_fsdp ? ": this is a profile of FSDP" : "";
  if (events.hooks_without_shape > 0) {
    throw BadInput(
        path + kind +
        ": its gradients have no shapes or types. Record it again with torch.profiler.profile(record_shapes=True)");
  }
  if (events.hooks.empty()) {
    throw BadInput(path + kind +
                   ": it has no gradient events (torch::autograd::AccumulateGrad). Record whole training steps with "
                   "torch.profiler.profile(activities=[CPU, CUDA], record_shapes=True), and do not thin the file out");
  }
  return PassFinder(std::move(events), notices).find(path);
}

}  // namespace gradsync::cli
