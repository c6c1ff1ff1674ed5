// The backward of a reentrant activation checkpoint detaches its inputs, recomputes forward, and runs a nested backward
// in which those inputs are leaves. So they get AccumulateGrad events, which look like parameters' hooks. The
// checkpoint's forward event gives the number of inputs, which separates their detaches from the model's own. For each
// input, one hook of the same shape and dtype is dropped. An input that needs no gradient has no hook, and normally no
// parameter has its shape either.
#include "tools/cli/import/checkpoints.hpp"

#include <algorithm>
#include <iterator>
#include <set>

#include "tools/cli/import/event_lookup.hpp"

namespace gradsync::cli {
namespace {

/// The kinds of the tensors that the checkpoint was given.
std::multiset<std::uint32_t> input_kinds(const Events& events, const Events::Checkpoint& checkpoint) {
  const Events::Span& span = checkpoint.span;
  const auto inner = std::ranges::upper_bound(events.nodes, span.begin, {}, &Events::Span::begin);
  const double recomputed = std::min(span.end, inner == events.nodes.end() ? kNever : inner->begin);
  const auto known = events.checkpoint_inputs.find(checkpoint.sequence.value_or(-1));
  const std::size_t max_inputs = known == events.checkpoint_inputs.end() ? kMaxEventsSearched : known->second;
  std::multiset<std::uint32_t> kinds;
  for (const Events::Span& detach : between(events.detached, span.begin, recomputed, &Events::Span::begin)) {
    if (kinds.size() == max_inputs) break;
    if (detach.thread == span.thread) kinds.insert(detach.kind);
  }
  return kinds;
}

}  // namespace

void drop_checkpoint_inputs(Events& events) {
  if (events.checkpoints.empty()) return;
  std::ranges::sort(events.detached, {}, &Events::Span::begin);
  std::ranges::sort(events.checkpoints, {}, [](const Events::Checkpoint& one) { return one.span.begin; });
  std::set<const Events::Span*> inputs;
  for (auto checkpoint = events.checkpoints.begin(); checkpoint != events.checkpoints.end(); ++checkpoint) {
    // An execution trace does not say where a node ends.
    if (events.is_execution_trace) {
      checkpoint->span.end = checkpoint + 1 == events.checkpoints.end() ? kNever : checkpoint[1].span.begin;
    }
    std::multiset<std::uint32_t> kinds = input_kinds(events, *checkpoint);
    const auto hooks = between(events.hooks, checkpoint->span.begin, checkpoint->span.end, &Events::Span::begin);
    const auto take = [&](const Events::Span& hook) {
      if (kinds.contains(hook.kind) && inputs.insert(&hook).second) kinds.extract(hook.kind);
    };
    // The inputs' gradients come last in a checkpoint, but in an execution trace other hooks may follow those.
    if (events.is_execution_trace) {
      std::ranges::for_each(hooks, take);
    } else {
      std::ranges::for_each(hooks | std::views::reverse, take);
    }
  }
  std::deque<Events::Span> kept;
  std::ranges::copy_if(events.hooks, std::back_inserter(kept),
                       [&](const Events::Span& hook) { return !inputs.contains(&hook); });
  events.hooks = std::move(kept);
}

}  // namespace gradsync::cli
