// `gradsync bench trace`: times a whole step with no compute, against hand-written allreduce loops.
#include <utility>

#include "tools/cli/bench/backward_order.hpp"
#include "tools/cli/bench/context.hpp"
#include "tools/cli/common/gradient_set.hpp"
#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

/// Buffers that are averaged together, in the order of their launches.
using Launches = std::vector<std::vector<Buffer>>;

class TraceStepBench {
 public:
  TraceStepBench(BenchContext& context, const Trace& trace)
      : context_(context),
        parameters_(with_one_hook(trace.parameters)),
        order_(backward_order(trace)),
        gradients_(context.memory, parameters_, context.options.storage),
        reducer_(context.group, gradients_.declare(parameters_),
                 {.storage = context.options.storage, .wire_dtype = context.options.wire_dtype}) {
    gradients_.attach(reducer_);
  }

  void measure() {
    // The plan is final after the first step, and is in use from the second.
    for (int i = 0; i < 2; ++i) static_cast<void>(count_wrong());
    if (context_.vendor) lay_out(reducer_.plan());
    const std::string call = context_.peer_name(Collective::allreduce);
    const std::array names{call + " for each layer", call + " for each of the same buckets"};
    const auto runs =
        context_.alternate({context_.timed([&] { step(); }), peer(layers_, names[0]), peer(buckets_, names[1])});

    Row row{.what = "step",
            .size_bytes = gradient_bytes(parameters_),
            .dtype = std::ranges::max(parameters_, {}, element_count).dtype,
            .bus_factor = 2 - (2.0 / context_.group.size()),
            .wrong = context_.total(count_wrong()),
            .ours = runs[0]};
    for (const Parameter& parameter : parameters_) row.count += element_count(parameter);
    if (!context_.vendor) return context_.table.add(row);
    for (std::size_t i = 0; i < names.size(); ++i) {
      row.peer = names.at(i);
      row.theirs = runs[i + 1];
      context_.table.add(row);
    }
  }

 private:
  Step step() {
    reducer_.begin();
    for (const ParameterId id : order_) reducer_.mark_ready(id, gradients_.fire(id));
    return reducer_.finish();
  }

  std::uint64_t count_wrong() {
    const std::vector<double> own = context_.pattern.to_average(context_.group.rank());
    gradients_.write(Addends(parameters_.size(), {Addend{own}}), false);
    gradients_.end_window();
    context_.group.barrier();
    const Step result = step();
    result.synchronize();
    const std::vector<double> mean = context_.pattern.sum();
    std::uint64_t wrong = 0;
    for (const ParameterId id : order_) {
      const Gradient gradient = result.gradient(id);
      wrong +=
          context_.pattern.count_wrong_mean({gradient.data, gradient.count, gradient.dtype, gradient.device}, mean);
      context_.watch.note_progress();
    }
    return wrong;
  }

  /// Allocates the gradients of the hand-written loops, one plain allocation for each bucket. Consecutive parameters
  /// whose names match up to the last dot count as one layer.
  void lay_out(const Plan& plan) {
    std::vector<Buffer> slices(parameters_.size());
    for (const Bucket& bucket : plan.buckets) {
      Buffer whole{nullptr, 0, parameters_[bucket.parameters[0]].dtype, context_.group.device()};
      for (const ParameterId id : bucket.parameters) whole.count += element_count(parameters_[id]);
      std::byte* next = owned_.emplace_back(context_.memory.allocate(whole.count * size_of(whole.dtype))).get();
      whole.data = next;
      buckets_.push_back({whole});
      for (const ParameterId id : bucket.parameters) {
        slices[id] = {next, element_count(parameters_[id]), whole.dtype, whole.device};
        next += gradient_bytes(parameters_[id]);
      }
    }
    std::string_view layer;
    for (const ParameterId id : order_) {
      const std::string_view name = parameters_[id].name;
      const std::string_view stem = name.substr(0, name.rfind('.'));
      if (std::exchange(layer, stem) != stem || layers_.empty()) layers_.emplace_back();
      layers_.back().push_back(slices[id]);
    }
  }

  TimedLoop peer(const Launches& launches, std::string_view name) {
    if (!context_.vendor) return {};
    Vendor& vendor = *context_.vendor;
    const auto possible = [&](const std::vector<Buffer>& bucket) {
      return vendor.supports(Collective::allreduce, bucket[0]);
    };
    if (!std::ranges::all_of(buckets_, possible)) return {};
    const auto loop = [&] {
      for (const std::vector<Buffer>& together : launches) vendor.start_average(together);
      vendor.join();
    };
    const std::vector<double> own = context_.pattern.to_average(context_.group.rank());
    for (const std::vector<Buffer>& bucket : buckets_) context_.pattern.write(bucket[0], own);
    loop();
    const std::vector<double> mean = context_.pattern.sum();
    std::uint64_t wrong = 0;
    for (const std::vector<Buffer>& bucket : buckets_) wrong += context_.pattern.count_wrong_mean(bucket[0], mean);
    context_.require_correct_peer(wrong, name);
    return context_.timed(loop);
  }

  BenchContext& context_;
  std::vector<Parameter> parameters_;
  std::vector<ParameterId> order_;
  GradientSet gradients_;
  Reducer reducer_;
  std::vector<std::shared_ptr<std::byte>> owned_;
  Launches layers_;
  Launches buckets_;
};

}  // namespace

void bench_trace(BenchContext& context, const Trace& trace) { TraceStepBench(context, trace).measure(); }

}  // namespace gradsync::cli
