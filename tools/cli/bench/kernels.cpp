// `gradsync bench kernels`: times each CUDA kernel on a trace's buckets, against a device-to-device copy. An iteration
// goes through all the buckets, so that none stays in the GPU's cache.
#include "cuda_kernels/kernels.hpp"

#include <cmath>

#include "tools/cli/bench/backward_order.hpp"
#include "tools/cli/bench/context.hpp"
#include "tools/cli/common/cuda_check.hpp"
#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

using kernels::Segment;

kernels::Type type_of(DType dtype) {
  static constexpr std::array kTypes{kernels::Type::f64, kernels::Type::f32, kernels::Type::f16, kernels::Type::bf16};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

/// A bucket's gradients, each in an allocation of its own, and two arrays with room for them all.
struct Workload {
  DType dtype = DType::f32;
  /// The dtype that the cast benchmark converts to.
  DType other = DType::f32;
  std::size_t count = 0;
  std::byte* flat = nullptr;
  std::byte* spare = nullptr;
  std::vector<Segment> packs{};
  std::vector<Segment> unpacks{};
  std::vector<Segment> casts{};
};

class KernelBench {
 public:
  KernelBench(BenchContext& context, const Trace& trace) : context_(context), values_(context.pattern.of_rank(0)) {
    constexpr std::size_t kEntries = 32768;
    int processors = 0;
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, context.group.device().index()),
          "cudaDeviceGetAttribute");
    check(kernels::load_kernels(), "loading the kernels");
    owned_.push_back(context.memory.allocate_host(kEntries * sizeof(kernels::Entry)));
    auto* pinned = reinterpret_cast<kernels::Entry*>(owned_.back().get());
    tables_ = std::make_unique<kernels::TableCache>(
        reinterpret_cast<kernels::Entry*>(allocate(kEntries * sizeof(kernels::Entry))), pinned, kEntries, true);
    queue_ = {native(context.memory.stream()), static_cast<std::size_t>(kernels::kBlocksPerProcessor * processors),
              tables_.get()};
    sums_ = reinterpret_cast<double*>(allocate((kernels::kPartials + kernels::kSubtotals + 2) * sizeof(double)));
    for (const Bucket& bucket : plan_of(trace).buckets) add(bucket, trace.parameters);
  }

  void measure() {
    const auto copy = [&](std::span<const Segment> segments, DType from, DType to) {
      check(kernels::copy_segments(segments, {type_of(from), type_of(to)}, queue_), "the copy kernel");
    };
    row(
        "pack", [&](const Workload& work) { copy(work.packs, work.dtype, work.dtype); },
        [&](const Workload& work) { return count_wrong(work.packs, work.dtype); });
    for (const Workload& work : workloads_) {
      for (const Segment& segment : work.unpacks) context_.pattern.write(target(segment, work.dtype), std::array{-1.0});
    }
    row(
        "unpack", [&](const Workload& work) { copy(work.unpacks, work.dtype, work.dtype); },
        [&](const Workload& work) { return count_wrong(work.unpacks, work.dtype); });
    row(
        "cast", [&](const Workload& work) { copy(work.casts, work.dtype, work.other); },
        [&](const Workload& work) { return count_wrong(work.casts, work.other); });
    measure_sum();
    row("norm", [&](const Workload& work) { take_norm(work); }, [&](const Workload& work) { return wrong_norm(work); });
  }

 private:
  std::byte* allocate(std::size_t size_bytes) {
    return owned_.emplace_back(context_.memory.allocate(size_bytes)).get();
  }

  [[nodiscard]] Plan plan_of(const Trace& trace) const {
    Reducer reducer(context_.group, with_one_hook(trace.parameters));
    for (int step = 0; step < 2; ++step) {
      reducer.begin();
      for (const ParameterId id : backward_order(trace)) reducer.mark_ready(id);
      reducer.finish().synchronize();
    }
    return reducer.plan();
  }

  // As in a Reducer's arena, each gradient starts at a multiple of 256 bytes.
  void add(const Bucket& bucket, const std::vector<Parameter>& parameters) {
    Workload& work = workloads_.emplace_back();
    work.dtype = work.other = parameters[bucket.parameters[0]].dtype;
    if (work.dtype != DType::f64) work.other = work.dtype == DType::f32 ? DType::bf16 : DType::f32;
    const std::size_t width = size_of(work.dtype);
    const auto padded = [&](ParameterId id) { return (gradient_bytes(parameters[id]) + 255) / 256 * 256 / width; };
    for (const ParameterId id : bucket.parameters) work.count += padded(id);
    work.flat = allocate(work.count * width);
    work.spare = allocate(work.count * std::max(width, size_of(work.other)));
    std::size_t at = 0;
    for (const ParameterId id : bucket.parameters) {
      const std::size_t count = element_count(parameters[id]);
      std::byte* own = allocate(count * width);
      work.packs.push_back({own, work.flat + (at * width), count});
      work.unpacks.push_back({work.flat + (at * width), own, count});
      work.casts.push_back({own, work.spare + (at * size_of(work.other)), count});
      context_.pattern.write(target(work.unpacks.back(), work.dtype), values_);
      at += padded(id);
    }
    context_.watch.note_progress();
  }

  /// Times the ordered sum, with the two halves of each bucket standing in for two ranks.
  void measure_sum() {
    const auto half = [&](const Workload& work, std::byte* array, std::size_t index) {
      return target({nullptr, array + (index * (work.count / 2) * size_of(work.dtype)), work.count / 2}, work.dtype);
    };
    std::vector<double> doubled = values_;
    for (double& value : doubled) value *= 2;
    for (const Workload& work : workloads_) {
      context_.pattern.write(half(work, work.flat, 0), doubled);
      context_.pattern.write(half(work, work.flat, 1), std::array{0.0});
    }
    const auto sum = [&](const Workload& work) {
      const kernels::OrderedSum task{work.flat, 2, work.count / 2, work.spare, work.count / 2, 2};
      check(kernels::sum_in_order(task, type_of(work.dtype), queue_), "the sum kernel");
    };
    row("sum", sum,
        [&](const Workload& work) { return context_.pattern.count_wrong(half(work, work.spare, 0), values_); });
  }

  [[nodiscard]] double* root() const { return sums_ + kernels::kPartials + kernels::kSubtotals; }

  void take_norm(const Workload& work) const {
    double* subtotals = sums_ + kernels::kPartials;
    check(cudaMemsetAsync(sums_, 0, kernels::kPartials * sizeof(double), queue_.stream), "cudaMemsetAsync");
    check(kernels::add_squares(work.packs, type_of(work.dtype), sums_, queue_.stream), "the norm kernel");
    check(kernels::subtotal(sums_, subtotals, queue_.stream), "the norm kernel");
    check(kernels::take_root(subtotals, root(), root(), queue_.stream), "the norm kernel");
  }

  [[nodiscard]] std::uint64_t wrong_norm(const Workload& work) const {
    double squares = 0;
    for (const Segment& segment : work.packs) {
      for (std::size_t i = 0; i < values_.size(); ++i) {
        const std::size_t times = (segment.count + values_.size() - 1 - i) / values_.size();
        squares += static_cast<double>(times) * values_[i] * values_[i];
      }
    }
    return context_.pattern.count_wrong({root(), 1, DType::f64, context_.group.device()},
                                        std::array{std::sqrt(squares)});
  }

  [[nodiscard]] Buffer target(const Segment& segment, DType dtype) const {
    return {segment.to, segment.count, dtype, context_.group.device()};
  }

  [[nodiscard]] std::uint64_t count_wrong(std::span<const Segment> segments, DType dtype) const {
    std::uint64_t wrong = 0;
    for (const Segment& segment : segments) wrong += context_.pattern.count_wrong(target(segment, dtype), values_);
    return wrong;
  }

  void row(const char* what, const std::function<void(const Workload&)>& kernel,
           const std::function<std::uint64_t(const Workload&)>& check_result) {
    const auto ours = [&] { std::ranges::for_each(workloads_, kernel); };
    const auto theirs = [&] {
      for (const Workload& work : workloads_)
        context_.memory.copy(work.spare, work.flat, work.count * size_of(work.dtype));
    };
    const auto runs = context_.alternate({context_.timed(ours), context_.timed(theirs)});
    Row result{.what = what,
               .dtype = std::ranges::max_element(workloads_, {}, &Workload::count)->dtype,
               .ours = runs[0],
               .peer = "a device-to-device copy of each bucket",
               .theirs = runs[1]};
    for (const Workload& work : workloads_) {
      kernel(work);
      result.wrong += check_result(work);
      result.count += work.count;
      result.size_bytes += work.count * size_of(work.dtype);
      context_.watch.note_progress();
    }
    context_.table.add(result);
  }

  BenchContext& context_;
  std::vector<double> values_;
  std::vector<std::shared_ptr<std::byte>> owned_;
  std::unique_ptr<kernels::TableCache> tables_;
  kernels::Queue queue_;
  double* sums_ = nullptr;
  std::vector<Workload> workloads_;
};

}  // namespace

void bench_kernels(BenchContext& context, const Trace& trace) { KernelBench(context, trace).measure(); }

}  // namespace gradsync::cli
