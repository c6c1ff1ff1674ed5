#include "reducer/storage/gradient_store.hpp"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "comm/base/reject.hpp"
#include "comm/device/device_checks.hpp"
#include "reducer/buckets/options.hpp"

namespace gradsync::detail {
namespace {

// This is cudaMalloc's alignment, so that kernels write a gradient as fast as if it had an allocation of its own.
constexpr std::size_t kAlignmentBytes = 256;

std::uintptr_t address(const Gradient& gradient) { return reinterpret_cast<std::uintptr_t>(gradient.data); }

/// Returns the non-empty parameters, sorted by the address of `gradient_of(id)`.
template <class GradientOf>
std::vector<ParameterId> by_address(std::size_t parameter_count, GradientOf gradient_of) {
  std::vector<ParameterId> ids;
  for (ParameterId id = 0; id < parameter_count; ++id) {
    if (gradient_of(id).count > 0) ids.push_back(id);
  }
  std::ranges::sort(ids, {}, [&](ParameterId id) { return address(gradient_of(id)); });
  return ids;
}

/// `Memory::arena` may be used only if every bucket is an in-place allreduce of f32 or bf16. The modes that pack gain
/// little from it, and may gather into the arena on one rank but into the caller's memory on another.
Memory memory_for_arena(const ParameterTable& table, const ReducerOptions& options) {
  const auto is_plain = [&](const Parameter& parameter) {
    const DType dtype = parameter.dtype;
    return (dtype == DType::f32 || dtype == DType::bf16) &&
           arithmetic_of(options).wire_type(dtype, Summation::in_transit) == dtype;
  };
  const bool plain = !options.sharded && !options.deterministic && std::ranges::all_of(table.parameters(), is_plain);
  return plain ? Memory::arena : Memory::group;
}

}  // namespace

void GradientStore::check(const char* call, const ParameterTable& table, ParameterId id, const Gradient& gradient,
                          Device device) {
  if (gradient.count != table.count(id) || gradient.dtype != table[id].dtype || gradient.device != device) {
    reject("{}: {} needs {} {} elements on {}, but was given {} {} elements on {}", call, table.quoted(id),
           table.count(id), name_of(table[id].dtype), describe(device), gradient.count, name_of(gradient.dtype),
           describe(gradient.device));
  }
  try {
    const Buffer buffer = as_buffer(gradient);
    check_buffer(call, buffer);
    check_address(call, buffer);
  } catch (const UsageError& error) {
    reject("{}, for {}", error.what(), table.quoted(id));
  }
}

void GradientStore::check(const ParameterTable& table, Storage storage, Device device) {
  std::vector<Gradient> given;
  for (ParameterId id = 0; id < table.size(); ++id) {
    const auto& gradient = table[id].gradient;
    if (table.is_sparse(id)) {
      if (gradient) reject("Reducer: {} is sparse, so it takes no `gradient`", table.quoted(id));
      given.emplace_back();
      continue;
    }
    if (gradient.has_value() != (storage == Storage::inplace)) {
      reject("Reducer: {} has {} `gradient`, but Storage::inplace, and only it, takes one for every parameter",
             table.quoted(id), gradient ? "a" : "no");
    }
    if (gradient) check("Reducer", table, id, given.emplace_back(*gradient), device);
  }
  const auto ids = by_address(given.size(), [&](ParameterId id) { return given[id]; });
  for (std::size_t i = 1; i < ids.size(); ++i) {
    if (address(given[ids[i - 1]]) + table.size_bytes(ids[i - 1]) > address(given[ids[i]])) {
      reject("Reducer: the gradients of {} and {} overlap; list a tied weight once, with `hooks` = 2",
             table.quoted(ids[i - 1]), table.quoted(ids[i]));
    }
  }
}

GradientStore::GradientStore(Backend& backend, const ParameterTable& table, const ReducerOptions& options, bool dense,
                             Allocation arena)
    : options_(options),
      rank_(backend.context().rank),
      world_size_(backend.context().size),
      shards_(table, options, world_size_),
      arena_(std::move(arena)),
      entries_(table.size()) {
  const Storage storage = options.storage;
  if (storage == Storage::inplace) {
    for (ParameterId id = 0; id < table.size(); ++id) {
      entries_[id] = {table[id].gradient.value_or(Gradient{nullptr, 0, table[id].dtype, backend.context().device}),
                      table.count(id)};
    }
  } else {
    lay_out_arena(backend, table, dense ? memory_for_arena(table, options) : Memory::group);
  }
  link_neighbours();
  if (storage == Storage::inplace && backend.context().size > 1) keep_common_links(backend);

  std::map<DType, std::vector<ParameterId>> by_type;
  for (ParameterId id = 0; id < table.size(); ++id) by_type[table[id].dtype].push_back(id);
  for (const auto& [dtype, ids] : by_type) {
    auto& segments = zeroing_.emplace_back(dtype, std::vector<Segment>()).second;
    for (const Buffer& range : ranges(ids)) segments.push_back({nullptr, range.data, range.count});
  }
}

// Gradients are laid out type by type in reverse registration order, so that a bucket of the first plan is one
// contiguous range, and a bucket of a similar plan is only a few.
void GradientStore::lay_out_arena(Backend& backend, const ParameterTable& table, Memory memory) {
  std::vector<std::size_t> offsets(table.size());
  std::size_t size_bytes = 0;
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    for (ParameterId id = table.size(); id-- > 0;) {
      if (table[id].dtype != dtype) continue;
      offsets[id] = size_bytes;
      size_bytes += round_up(table.size_bytes(id), kAlignmentBytes);
    }
  }
  if (arena_.data() == nullptr) {
    arena_ = Access::allocation(backend.allocate(size_bytes, memory), size_bytes, backend.context().device);
  } else if (size_bytes > 0) {
    sharing_ = backend.share(arena_.data(), size_bytes);
  }
  for (ParameterId id = 0; id < table.size(); ++id) {
    const DType dtype = table[id].dtype;
    entries_[id] = {
        {static_cast<std::byte*>(arena_.data()) + offsets[id], table.count(id), dtype, backend.context().device},
        round_up(table.size_bytes(id), kAlignmentBytes) / size_of(dtype)};
  }
}

void GradientStore::link_neighbours() {
  const auto ids = by_address(entries_.size(), [&](ParameterId id) { return buffer_of(id); });
  for (std::size_t i = 1; i < ids.size(); ++i) {
    Entry& before = entries_[ids[i - 1]];
    const Gradient& after = buffer_of(ids[i]);
    if (before.gradient.dtype == after.dtype &&
        address(before.gradient) + (before.padded_count * size_of(after.dtype)) == address(after)) {
      before.next = ids[i];
    }
  }
}

void GradientStore::keep_common_links(Backend& backend) {
  links_ = std::make_unique<HostExchange>(backend, 2 * entries_.size(), DType::i64);
  HostExchange& exchange = *links_;
  // One max-allreduce of x and -x gives both the maximum and the minimum of x, which are equal if all ranks agree.
  auto values = exchange.values<std::int64_t>();
  for (ParameterId id = 0; id < entries_.size(); ++id) {
    values[2 * id] = static_cast<std::int64_t>(entries_[id].next.value_or(entries_.size()));
    values[(2 * id) + 1] = -values[2 * id];
  }
  exchange.reduce({"making a Reducer"});
  values = exchange.values<std::int64_t>();
  for (ParameterId id = 0; id < entries_.size(); ++id) {
    if (values[2 * id] != -values[(2 * id) + 1]) entries_[id].next.reset();
  }
}

// Addresses differ between ranks, so the result must depend only on the order of `members` and on `Entry::next`.
std::vector<Buffer> GradientStore::ranges(std::span<const ParameterId> members) const {
  const std::unordered_set<ParameterId> inside(members.begin(), members.end());
  std::unordered_set<ParameterId> follows_another;
  for (const ParameterId id : members) {
    if (const auto next = entries_[id].next) follows_another.insert(*next);
  }
  std::vector<Buffer> merged;
  for (const ParameterId first : members) {
    if (follows_another.contains(first) || buffer_of(first).count == 0) continue;
    Buffer& range = merged.emplace_back(buffer_of(first).data, 0, buffer_of(first).dtype, buffer_of(first).device);
    for (std::optional id = first; id && inside.contains(*id); id = entries_[*id].next) {
      range.count += entries_[*id].padded_count;
    }
  }
  return merged;
}

Gradient GradientStore::result(ParameterId id, const LocalGradient& local, bool reduced) const {
  Gradient gradient = buffer_of(id);
  if (local.user_data != nullptr && (options_.copy_back || !reduced)) gradient.data = local.user_data;
  return gradient;
}

void GradientStore::add_copies(ParameterId id, const LocalGradient& local, const Contribution& contribution,
                               Copies& copies) const {
  const Buffer own = as_buffer(buffer_of(id));
  // A single rank's unweighted gradient is its own result, unless a hook changes it, and can stay where the caller has
  // it.
  const bool stays = world_size_ == 1 && contribution.weight == 1 && options_.copy_back && !options_.comm_hook.reduce;
  const bool staged = options_.storage == Storage::staged && local.used && !contribution.abandoned && !stays;
  if (!contribution.counts() || !(local.used || options_.send_unused_contents)) {
    copies.loads.push_back({nullptr, own.data, own.count});
  } else if (staged) {
    copies.loads.push_back({local.user_data, own.data, own.count});
  }
  if (options_.storage != Storage::staged) return;
  copies.loads_everything = true;
  const Shard shard = staged && options_.copy_back ? shards_.received(id, rank_) : Shard();
  const Buffer given{local.user_data, own.count, own.dtype};
  copies.stores.push_back({part_of(own, shard.begin, 0).data, part_of(given, shard.begin, 0).data, shard.count});
}

}  // namespace gradsync::detail
