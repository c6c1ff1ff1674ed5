#include "comm/host/recursive_exchange.hpp"

#include <numeric>

namespace gradsync::detail::host {

RecursiveExchange::RecursiveExchange(Transport& transport, std::vector<int> members, std::size_t self,
                                     const Tuning& tuning)
    : transport_(transport), members_(std::move(members)), self_(self), small_bytes_(tuning.small_bytes()) {}

RecursiveExchange RecursiveExchange::of_all_ranks(Transport& transport, const Tuning& tuning) {
  std::vector<int> members(static_cast<std::size_t>(transport.size()));
  std::iota(members.begin(), members.end(), 0);
  return {transport, std::move(members), static_cast<std::size_t>(transport.rank()), tuning};
}

RecursiveExchange RecursiveExchange::across_hosts(Transport& transport, const Tuning& tuning) {
  const Hosts& hosts = transport.hosts();
  std::vector<int> members;
  if (hosts.local_rank < hosts.fewest_ranks()) {
    for (const auto& ranks : hosts.ranks) members.push_back(ranks[hosts.local_rank]);
  }
  return {transport, std::move(members), hosts.host, tuning};
}

bool RecursiveExchange::is_small(std::size_t size_bytes, bool in_order) const {
  // The other way to sum in order is an all-to-all, whose cost grows with the members just as gathering does.
  constexpr std::size_t kMostCountedInOrder = 16;
  return size() > kRadix && size_bytes * (in_order ? std::min(size(), kMostCountedInOrder) : size()) <= small_bytes_;
}

template <class CountOf>
std::size_t RecursiveExchange::divide(CountOf count_of) {
  starts_.resize(size() + 1);
  for (std::size_t block = 0; block < size(); ++block) starts_[block + 1] = starts_[block] + count_of(ahead(block));
  return starts_.back() - starts_[size() - self_];
}

void RecursiveExchange::allreduce(const Buffer& terms, const Reduction& params, bool in_order, std::byte* result,
                                  const Wait& wait) {
  Reduction of_terms = params;
  of_terms.from = terms.dtype;
  const std::size_t term_bytes = size_bytes(terms);
  if (is_small(term_bytes, in_order)) {
    divide([&](std::size_t /*member*/) { return terms.count; });
    std::byte* all = at_least(incoming_, size() * term_bytes);
    convert(terms, all, terms.dtype);
    gather_steps(all, 0, size_of(terms.dtype), kRadix, wait);
    sources_.resize(size());
    for (std::size_t block = 0; block < size(); ++block) sources_[ahead(block)] = all + (block * term_bytes);
    const std::array<void*, 1> destination{result};
    reduce(of_terms, sources_, destination, terms.count);
    return;
  }
  const std::size_t radix = in_order ? std::max(size(), kRadix) : kRadix;
  const std::size_t origin = divide([&](std::size_t member) { return Slice::of(terms.count, size(), member).count; });
  reduce_steps(bytes_of(terms), origin, of_terms, radix, result + (origin * size_of(params.to)), wait);
  gather_steps(result, origin, size_of(params.to), radix, wait);
}

void RecursiveExchange::reduce_scatter(const std::byte* terms, std::span<const std::size_t> counts,
                                       const Reduction& params, std::byte* result, const Wait& wait) {
  reduce_steps(terms, divide([&](std::size_t member) { return counts[member]; }), params, kRadix, result, wait);
}

void RecursiveExchange::allgather(std::byte* data, std::span<const std::size_t> counts, DType dtype, const Wait& wait) {
  gather_steps(data, divide([&](std::size_t member) { return counts[member]; }), size_of(dtype), kRadix, wait);
}

template <class Visit>
void RecursiveExchange::for_each_message(const Step& step, std::size_t first, std::size_t blocks, Visit visit) const {
  const std::size_t at = position(step, first);
  const std::size_t count = starts_[first + blocks] - starts_[first];
  const std::size_t head = std::min(count, starts_.back() - at);
  visit(at, head, 0);
  if (head < count) visit(0, count - head, head);
}

void RecursiveExchange::reduce_steps(const std::byte* terms, std::size_t origin, Reduction params, std::size_t radix,
                                     std::byte* result, const Wait& wait) {
  Step step{size(), ceil_div(size(), radix), origin};
  const std::byte* data = terms;
  while (step.kept > 1) {
    const DType partial_type = params.op <= ReduceOp::mean ? wide_type(params.from) : params.from;
    std::byte* sums = at_least(partial_sums_, starts_[step.kept] * size_of(partial_type));
    exchange_parts(step, data, size_of(params.from), wait);
    sum_parts(step, data, {.from = params.from, .to = partial_type, .op = params.op, .weights = params.weights}, sums);
    params.from = partial_type;
    params.weights = {};
    data = sums;
    step = {step.kept, ceil_div(step.kept, radix), 0};
  }
  exchange_parts(step, data, size_of(params.from), wait);
  sum_parts(step, data, params, result);
}

// What the member `distance` behind this one sends is at `(distance / step.kept) - 1` in `incoming_`, counted in parts.
void RecursiveExchange::exchange_parts(const Step& step, const std::byte* data, std::size_t width, const Wait& wait) {
  const std::size_t part_bytes = starts_[step.kept] * width;
  std::byte* part = at_least(incoming_, (step.held - 1) / step.kept * part_bytes);
  for (std::size_t distance = step.kept; distance < step.held; distance += step.kept) {
    for_each_message(step, distance, std::min(step.kept, step.held - distance),
                     [&](std::size_t at, std::size_t count, std::size_t /*offset*/) {
                       transport_.send(data + (at * width), count * width, members_[ahead(distance)]);
                     });
  }
  for (std::size_t distance = step.kept; distance < step.held; distance += step.kept, part += part_bytes) {
    for_each_message(step, 0, std::min(step.kept, step.held - distance),
                     [&](std::size_t /*at*/, std::size_t count, std::size_t offset) {
                       transport_.recv(part + (offset * width), count * width, members_[behind(distance)]);
                     });
  }
  transport_.complete(wait);
}

void RecursiveExchange::sum_parts(const Step& step, const std::byte* data, const Reduction& params, std::byte* sums) {
  const std::size_t width = size_of(params.from);
  for (std::size_t block = 0; block < step.kept; ++block) {
    // The last part may be too short to have this block. The others are taken in the order of their senders.
    const std::size_t parts = ceil_div(step.held - block, step.kept);
    const std::size_t lowest = std::min(parts - 1, self_ / step.kept);
    sources_.clear();
    weights_.clear();
    for (std::size_t i = 0; i < parts; ++i) {
      const std::size_t part = (lowest + parts - i) % parts;
      sources_.push_back(part == 0 ? data + (position(step, block) * width)
                                   : incoming_.data() + ((((part - 1) * starts_[step.kept]) + starts_[block]) * width));
      if (!params.weights.empty()) weights_.push_back(params.weights[behind(part * step.kept)]);
    }
    Reduction of_block = params;
    of_block.weights = weights_;
    const std::array<void*, 1> destination{sums + (starts_[block] * size_of(params.to))};
    reduce(of_block, sources_, destination, starts_[block + 1] - starts_[block]);
  }
}

void RecursiveExchange::gather_steps(std::byte* data, std::size_t origin, std::size_t width, std::size_t radix,
                                     const Wait& wait) {
  std::size_t power = 1;
  while (power < size()) power *= radix;
  for (; power > 1; power /= radix) {
    const Step step{ceil_div(size(), power / radix), ceil_div(size(), power), origin};
    for (std::size_t distance = step.kept; distance < step.held; distance += step.kept) {
      for_each_message(step, 0, std::min(step.kept, step.held - distance),
                       [&](std::size_t at, std::size_t count, std::size_t /*offset*/) {
                         transport_.send(data + (at * width), count * width, members_[behind(distance)]);
                       });
    }
    for (std::size_t distance = step.kept; distance < step.held; distance += step.kept) {
      for_each_message(step, distance, std::min(step.kept, step.held - distance),
                       [&](std::size_t at, std::size_t count, std::size_t /*offset*/) {
                         transport_.recv(data + (at * width), count * width, members_[ahead(distance)]);
                       });
    }
    transport_.complete(wait);
  }
}

}  // namespace gradsync::detail::host
