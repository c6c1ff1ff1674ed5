#include "comm/group/replica_check.hpp"

#include "comm/base/hash.hpp"

namespace gradsync::detail {
namespace {

constexpr Label kComparing{"compare_replicas"};

}  // namespace

ReplicaCheck::ReplicaCheck(Backend& backend)
    : backend_(backend),
      digests_(backend.allocate(kMostDigests * sizeof(std::uint64_t), Backend::Memory::control)),
      extremes_(backend, 2 * kMostDigests, DType::i64),
      votes_(backend, static_cast<std::size_t>(backend.context().size), DType::i64) {}

// A value is the same everywhere if its maximum is the complement of its complement's maximum.
std::optional<std::size_t> ReplicaCheck::first_difference(std::span<const std::uint64_t> own) {
  const auto values = extremes_.values<std::uint64_t>();
  for (std::size_t i = 0; i < own.size(); ++i) {
    values[2 * i] = own[i];
    values[(2 * i) + 1] = ~own[i];
  }
  backend_.synchronize(extremes_.reduce(kComparing));
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (values[2 * i] != ~values[(2 * i) + 1]) return i;
  }
  return std::nullopt;
}

std::vector<int> ReplicaCheck::vote(std::uint64_t own) {
  const auto values = votes_.values<std::uint64_t>();
  std::ranges::fill(values, 0);
  values[static_cast<std::size_t>(backend_.context().rank)] = own;
  backend_.synchronize(votes_.reduce(kComparing, {ReduceOp::sum}));
  return outvoted(group_by_value(std::vector<std::optional<std::uint64_t>>(values.begin(), values.end())));
}

std::optional<Divergence> ReplicaCheck::compare(const Operation& all) {
  if (backend_.context().size == 1) return std::nullopt;
  std::uint64_t layout = 0;
  for (const Buffer& buffer : all.inputs) layout = mix(layout, buffer.dtype, buffer.count);
  if (first_difference({&layout, 1})) {
    const std::vector<int> ranks = vote(layout);
    backend_.context()
        .wait(kComparing)
        .fail(fmt::format("the ranks' lists differ in length, types or counts; see {}", name_ranks(ranks)), ranks);
  }

  Operation batch{.kind = Kind::digest, .label = kComparing, .device = all.device, .report = digests_.get()};
  for (std::size_t first = 0; first < all.inputs.size(); first += kMostDigests) {
    const auto inputs = std::span(all.inputs).subspan(first, std::min(kMostDigests, all.inputs.size() - first));
    batch.inputs.assign(inputs.begin(), inputs.end());
    backend_.synchronize(backend_.submit(batch));
    const std::span own(static_cast<const std::uint64_t*>(digests_.get()), inputs.size());
    if (const auto index = first_difference(own)) return Divergence{first + *index, vote(own[*index])};
  }
  return std::nullopt;
}

}  // namespace gradsync::detail
