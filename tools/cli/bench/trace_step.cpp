// A whole step with no computing, beside the loops that a framework's author would write.
#include <utility>

#include "tools/cli/bench/backward_order.hpp"
#include "tools/cli/bench/context.hpp"
#include "tools/cli/common/gradient_set.hpp"
#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

/// Buffers that are averaged together, in the order of their launches.
using Launches = std::vector<std::vector<Buffer>>;

class Steps {
 public:
  Steps(Rig& rig, const Trace& trace)
      : rig_(rig),
        parameters_(with_one_hook(trace.parameters)),
        order_(backward_order(trace)),
        gradients_(rig.memory, parameters_, rig.options.storage),
        reducer_(rig.group, gradients_.declare(parameters_),
                 {.storage = rig.options.storage, .wire_dtype = rig.options.wire_dtype}) {
    gradients_.attach(reducer_);
  }

  void measure() {
    // The plan is final after the first step, and is in use from the second.
    for (int i = 0; i < 2; ++i) static_cast<void>(count_wrong());
    lay_out(reducer_.plan());
    const std::string call = rig_.vendor->name_of(Collective::allreduce);
    const std::array names{call + " for each layer", call + " for each of the same buckets"};
    const auto runs = rig_.alternate({rig_.timed([&] { step(); }), peer(layers_, names[0]), peer(buckets_, names[1])});

    Row row{.what = "step",
            .size_bytes = gradient_bytes(parameters_),
            .dtype = std::ranges::max(parameters_, {}, element_count).dtype,
            .bus_factor = 2 - (2.0 / rig_.group.size()),
            .wrong = rig_.total(count_wrong()),
            .ours = runs[0]};
    for (const Parameter& parameter : parameters_) row.count += element_count(parameter);
    for (std::size_t i = 0; i < names.size(); ++i) {
      row.peer = names.at(i);
      row.theirs = runs[i + 1];
      rig_.table.add(row);
    }
  }

 private:
  Step step() {
    reducer_.begin();
    for (const ParameterId id : order_) reducer_.mark_ready(id, gradients_.fire(id));
    return reducer_.finish();
  }

  std::uint64_t count_wrong() {
    const std::vector<double> own = rig_.pattern.to_average(rig_.group.rank());
    gradients_.write(Addends(parameters_.size(), {Addend{own}}), false);
    gradients_.end_window();
    rig_.group.barrier();
    const Step result = step();
    result.synchronize();
    const std::vector<double> mean = rig_.pattern.sum();
    std::uint64_t wrong = 0;
    for (const ParameterId id : order_) {
      const Gradient gradient = result.gradient(id);
      wrong += rig_.pattern.count_wrong_mean({gradient.data, gradient.count, gradient.dtype, gradient.device}, mean);
      rig_.watch.note_progress();
    }
    return wrong;
  }

  /// The peers' gradients: an ordinary allocation for each bucket. A layer is a row of names alike up to the last dot.
  void lay_out(const Plan& plan) {
    std::vector<Buffer> homes(parameters_.size());
    for (const Bucket& bucket : plan.buckets) {
      Buffer whole{nullptr, 0, parameters_[bucket.parameters[0]].dtype, rig_.group.device()};
      for (const ParameterId id : bucket.parameters) whole.count += element_count(parameters_[id]);
      std::byte* next = owned_.emplace_back(rig_.memory.allocate(whole.count * size_of(whole.dtype))).get();
      whole.data = next;
      buckets_.push_back({whole});
      for (const ParameterId id : bucket.parameters) {
        homes[id] = {next, element_count(parameters_[id]), whole.dtype, whole.device};
        next += gradient_bytes(parameters_[id]);
      }
    }
    std::string_view layer;
    for (const ParameterId id : order_) {
      const std::string_view name = parameters_[id].name;
      const std::string_view stem = name.substr(0, name.rfind('.'));
      if (std::exchange(layer, stem) != stem || layers_.empty()) layers_.emplace_back();
      layers_.back().push_back(homes[id]);
    }
  }

  Contender peer(const Launches& launches, std::string_view name) {
    Vendor& vendor = *rig_.vendor;
    const auto possible = [&](const std::vector<Buffer>& bucket) {
      return vendor.can(Collective::allreduce, bucket[0]);
    };
    if (!std::ranges::all_of(buckets_, possible)) return {};
    const auto loop = [&] {
      for (const std::vector<Buffer>& together : launches) vendor.start_average(together);
      vendor.join();
    };
    const std::vector<double> own = rig_.pattern.to_average(rig_.group.rank());
    for (const std::vector<Buffer>& bucket : buckets_) rig_.pattern.write(bucket[0], own);
    loop();
    const std::vector<double> mean = rig_.pattern.sum();
    std::uint64_t wrong = 0;
    for (const std::vector<Buffer>& bucket : buckets_) wrong += rig_.pattern.count_wrong_mean(bucket[0], mean);
    rig_.require_right(wrong, name);
    return rig_.timed(loop);
  }

  Rig& rig_;
  std::vector<Parameter> parameters_;
  std::vector<ParameterId> order_;
  GradientSet gradients_;
  Reducer reducer_;
  std::vector<std::shared_ptr<std::byte>> owned_;
  Launches layers_;
  Launches buckets_;
};

}  // namespace

void bench_trace(Rig& rig, const Trace& trace) { Steps(rig, trace).measure(); }

}  // namespace gradsync::cli
