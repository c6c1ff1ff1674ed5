// `gradsync bench COLLECTIVE...`: times each collective at a range of sizes, against the plain NCCL or MPI call.
#include "tools/cli/bench/context.hpp"

namespace gradsync::cli {
namespace {

/// One collective at one size. As in nccl-tests, the size is that of the larger buffer, and the count is per rank.
class CollectiveCase {
 public:
  CollectiveCase(BenchContext& context, Collective collective, std::size_t size_bytes, void* large, void* small)
      : context_(context),
        collective_(collective),
        ranks_(static_cast<std::size_t>(context.group.size())),
        blocks_(collective == Collective::reduce_scatter || collective == Collective::allgather ? ranks_ : 1),
        block_{small, size_bytes / size_of(context.options.dtype) / blocks_, context.options.dtype,
               context.group.device()},
        whole_{large, block_.count * blocks_, block_.dtype, block_.device},
        input_(collective == Collective::allgather ? block_ : whole_),
        output_(collective == Collective::reduce_scatter ? block_ : whole_) {}

  void measure() {
    if (block_.count == 0 && collective_ != Collective::barrier) return;
    const std::string peer = context_.peer_name(collective_);
    const auto ours = [&] { run(); };
    const auto theirs = [&] { context_.vendor->run(collective_, input_, output_); };
    const bool has_peer = context_.vendor && context_.vendor->supports(collective_, whole_);
    if (has_peer) context_.require_correct_peer(count_wrong_after(theirs), peer);
    const auto runs = context_.alternate({context_.timed(ours), has_peer ? context_.timed(theirs) : TimedLoop()});
    context_.table.add({.what = kCollectiveNames.at(static_cast<std::size_t>(collective_)),
                        .size_bytes = whole_.count * size_of(whole_.dtype),
                        .count = block_.count,
                        .dtype = block_.dtype,
                        .bus_factor = bus_factor(),
                        .wrong = context_.total(count_wrong_after(ours)),
                        .ours = runs[0],
                        .peer = peer,
                        .theirs = runs[1]});
  }

 private:
  void run() const {
    const ProcessGroup& group = context_.group;
    switch (collective_) {
      case Collective::allreduce: return group.allreduce(output_).wait();
      case Collective::reduce_scatter: return group.reduce_scatter(input_, output_).wait();
      case Collective::allgather: return group.allgather(input_, output_).wait();
      case Collective::broadcast: return group.broadcast(output_, 0).wait();
      case Collective::barrier: return group.barrier();
    }
  }

  [[nodiscard]] double bus_factor() const {
    const double others_share = 1 - (1 / static_cast<double>(ranks_));
    if (collective_ == Collective::broadcast) return 1;
    return collective_ == Collective::allreduce ? 2 * others_share : others_share;
  }

  [[nodiscard]] std::uint64_t count_wrong_after(const std::function<void()>& call) const {
    const Pattern& pattern = context_.pattern;
    const int rank = context_.group.rank();
    pattern.write(output_, std::array{-1.0});
    pattern.write(input_, pattern.of_rank(rank));
    call();
    if (collective_ == Collective::allreduce) return pattern.count_wrong(output_, pattern.sum());
    if (collective_ == Collective::reduce_scatter) {
      return pattern.count_wrong(output_, pattern.sum(), static_cast<std::size_t>(rank) * block_.count);
    }
    std::uint64_t wrong = 0;
    Buffer block = block_;
    for (std::size_t from = 0; from < blocks_; ++from) {
      block.data = static_cast<std::byte*>(whole_.data) + (from * block.count * size_of(block.dtype));
      wrong += pattern.count_wrong(block, pattern.of_rank(static_cast<int>(from)));
    }
    return wrong;
  }

  BenchContext& context_;
  Collective collective_;
  std::size_t ranks_;
  std::size_t blocks_;
  Buffer block_;
  Buffer whole_;
  Buffer input_;
  Buffer output_;
};

std::shared_ptr<void> allocate_for(const BenchContext& context, std::size_t size_bytes) {
  if (context.options.own_memory) return context.memory.allocate(size_bytes);
  const auto allocation = std::make_shared<Allocation>(context.group.allocate(size_bytes));
  return {allocation, allocation->data()};
}

}  // namespace

void bench_collectives(BenchContext& context) {
  const BenchOptions& options = context.options;
  const auto large = allocate_for(context, options.max_bytes);
  const auto small = allocate_for(context, (options.max_bytes / static_cast<std::size_t>(context.group.size())) + 1);
  for (const Collective collective : options.collectives) {
    if (collective == Collective::barrier) {
      CollectiveCase(context, collective, 0, large.get(), small.get()).measure();
      continue;
    }
    for (std::size_t size_bytes = options.min_bytes; size_bytes <= options.max_bytes; size_bytes *= options.factor) {
      CollectiveCase(context, collective, size_bytes, large.get(), small.get()).measure();
    }
  }
}

}  // namespace gradsync::cli
