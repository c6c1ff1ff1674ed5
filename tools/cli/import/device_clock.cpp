#include "tools/cli/import/device_clock.hpp"

#include <algorithm>
#include <map>
#include <optional>

namespace gradsync::cli {
namespace {

/// Returns null if the profile lacks the launch. `events.launches` must be sorted by correlation id.
const Events::Launch* launch_of(const Events& events, const Events::DeviceWork& work) {
  const auto found = std::ranges::lower_bound(events.launches, work.correlation, {}, &Events::Launch::correlation);
  return found != events.launches.end() && found->correlation == work.correlation ? &*found : nullptr;
}

// A kernel's name may not say what it runs: NCCL has generic kernels, and before 2.19 its SendRecv kernel was the
// generic one. Recent profiles label each kernel with its collective. In older ones, the annotation around the launch
// names it.
Events::Collective collective_of(const Events& events, const Events::NcclKernel& kernel) {
  const Events::Launch* launch = launch_of(events, kernel.work);
  if (kernel.is_labelled || launch == nullptr) return kernel.collective;
  const auto begin_of = [](const Events::NcclCall& call) { return call.span.begin; };
  const auto after = std::ranges::upper_bound(events.nccl_calls, launch->at, {}, begin_of);
  auto call = std::make_reverse_iterator(after);
  for (std::size_t searched = 0; call != events.nccl_calls.rend() && searched < kMaxEventsSearched;
       ++call, ++searched) {
    if (call->span.thread == launch->thread && call->span.end >= launch->at) return call->collective;
  }
  return kernel.collective;
}

void add_nccl_waits(Events& events) {
  std::ranges::sort(events.nccl_calls, {}, [](const Events::NcclCall& call) { return call.span.begin; });
  for (const Events::NcclKernel& kernel : events.nccl_kernels) {
    const Events::Collective collective = collective_of(events, kernel);
    if (collective == Events::Collective::broadcast)
      events.broadcast_waits.push_back({kernel.work.begin, kernel.work.end});
    if (collective == Events::Collective::allreduce) events.allreduce_ends.push_back(kernel.work.end);
  }
}

/// The earliest GPU work launched within the profile, on the compute stream (the busiest one) or by NCCL.
std::optional<Events::DeviceWork> first_compute_work(const Events& events) {
  std::map<std::uint32_t, std::size_t> counts;
  for (const Events::DeviceWork& work : events.device_work) {
    if (launch_of(events, work) != nullptr) ++counts[work.stream];
  }
  if (counts.empty()) return std::nullopt;
  const std::uint32_t stream = std::ranges::max_element(counts, {}, [](const auto& one) { return one.second; })->first;
  std::optional<Events::DeviceWork> first;
  const auto consider = [&](const Events::DeviceWork& work) {
    if ((!first || work.begin < first->begin) && launch_of(events, work) != nullptr) first = work;
  };
  for (const Events::DeviceWork& work : events.device_work) {
    if (work.stream == stream) consider(work);
  }
  for (const Events::NcclKernel& kernel : events.nccl_kernels) consider(kernel.work);
  return first;
}

// Finds when the GPU finished the work of steps before the profile. That work has correlation ids outside the range of
// the profile's launches. If the profiler omitted it, the sign is that forward's first kernel starts long after its
// launch although the GPU looks idle.
double find_backlog_end(const Events& events) {
  constexpr double kMaxLaunchLatencyUs = 1000;
  const std::optional<Events::DeviceWork> first = first_compute_work(events);
  if (!first) return -kNever;
  const Events::Launch& launch = *launch_of(events, *first);
  double backlog_end = -kNever;
  double idle_since = launch.at + launch.duration;
  const auto look_at = [&](const Events::DeviceWork& work) {
    if (work.begin >= first->begin) return;
    const bool is_earlier =
        work.correlation < events.launches.front().correlation || work.correlation > events.launches.back().correlation;
    if (is_earlier) backlog_end = std::max(backlog_end, std::min(work.end, first->begin));
    idle_since = std::max(idle_since, work.end);
  };
  std::ranges::for_each(events.device_work, look_at);
  std::ranges::for_each(events.nccl_kernels, look_at, &Events::NcclKernel::work);
  const auto begins_later = [&](const Events::Span& span) { return span.begin > launch.at; };
  const bool in_forward =
      std::ranges::all_of(events.nodes, begins_later) && std::ranges::all_of(events.hooks, begins_later);
  return in_forward && first->begin - idle_since > kMaxLaunchLatencyUs ? first->begin : backlog_end;
}

}  // namespace

DeviceClock::DeviceClock(Events& events) {
  std::ranges::sort(events.launches, {}, &Events::Launch::correlation);
  backlog_end_ = find_backlog_end(events);
  add_nccl_waits(events);
  for (; !events.device_work.empty(); events.device_work.pop_front()) {
    const Events::DeviceWork& work = events.device_work.front();
    if (const Events::Launch* launch = launch_of(events, work))
      launched_.push_back({launch->at, work.end, 0, launch->thread});
  }
  events.launches.clear();
  // One CUDA graph launch has many kernels. Keep only the one that ends last.
  std::ranges::sort(launched_, {}, [](const Launched& one) { return std::pair(one.at, -one.device_end); });
  const auto launch = [](const Launched& one) { return std::pair(one.at, one.thread); };
  launched_.erase(std::ranges::unique(launched_, {}, launch).begin(), launched_.end());
  double busy_until = backlog_end_;
  for (Launched& one : launched_) one.busy_until = busy_until = std::max(busy_until, one.device_end);
}

double DeviceClock::caught_up(double at) const {
  const std::size_t before = between(launched_, -kNever, at, &Launched::at).size();
  return std::max(at, before == 0 ? backlog_end_ : launched_[before - 1].busy_until);
}

double DeviceClock::end_of(const Events::Span& span) const {
  double end = -kNever;
  for (const Launched& one :
       between(launched_, span.begin, span.end, &Launched::at) | std::views::take(kMaxEventsSearched)) {
    if (one.thread == span.thread) end = std::max(end, one.device_end);
  }
  return end > -kNever ? end : caught_up(span.end);
}

}  // namespace gradsync::cli
