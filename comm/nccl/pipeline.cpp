#include "comm/nccl/pipeline.hpp"

namespace gradsync::detail::nccl {
namespace {

constexpr std::size_t kAlignmentBytes = 256;
/// Bounds the table of an unpacking kernel, and the work that is left for the end of a step.
constexpr std::size_t kMostPending = 16;

bool overlaps(const Buffer& buffer, const void* data, std::size_t length_bytes) {
  const auto first = reinterpret_cast<std::uintptr_t>(buffer.data);
  const auto second = reinterpret_cast<std::uintptr_t>(data);
  return first < second + length_bytes && second < first + size_bytes(buffer);
}

}  // namespace

Pipeline::Pipeline(CommStream& stream, const Tuning& tuning, int most_blocks, bool captured)
    : stream_(stream),
      kernels_(stream.context().device, stream.context().timeout, pack_stream_.view(), most_blocks, captured,
               /*copies_only=*/true) {
  // Each half of a block must hold at least 64 elements for each rank twice over: once to send and once to receive.
  const std::size_t least_bytes = 4 * stream.ranks() * 64 * sizeof(double);
  small_.size_bytes = std::max(tuning.small_scratch_bytes, least_bytes);
  large_.size_bytes = std::max(tuning.scratch_bytes, least_bytes);
}

// With no round pending, `begin_operation` makes the packing stream wait for the NCCL stream, and so for `event`.
// Otherwise that would serialise packing behind the last round, so it waits for `event` alone. That is safe because
// only a step's buckets leave rounds pending, and no bucket reads what another writes.
void Pipeline::wait_stream(const cuda::Event& event) {
  if (!pending_.empty()) event.make_stream_wait(pack_stream_.view());
}

void Pipeline::begin_operation(std::span<const Segment> loads, DType dtype) {
  if (stream_.dry_run()) return;
  if (pending_.empty()) {
    event_.record(stream_.view());
    event_.make_stream_wait(pack_stream_.view());
  }
  kernels_.copy(loads, dtype);
}

std::byte* Pipeline::reserve(Block& block, std::size_t size_bytes) {
  if (!block.memory) block.memory = cuda::allocate_zeroed(block.size_bytes, stream_.context());
  auto* const start = static_cast<std::byte*>(block.memory.get());
  std::size_t offset = 0;
  for (const Round& round : pending_) {
    if (!overlaps(round.memory, start, block.size_bytes)) continue;
    const auto end = static_cast<std::size_t>(bytes_of(round.memory) - start) + detail::size_bytes(round.memory);
    offset = round_up(end, kAlignmentBytes);
  }
  if (offset + size_bytes > block.size_bytes) offset = 0;

  std::size_t overlapping = pending_.size() == kMostPending ? 1 : 0;
  std::size_t position = 0;
  for (const Round& round : pending_) {
    ++position;
    if (overlaps(round.memory, start + offset, size_bytes)) overlapping = position;
  }
  // If a kernel must unpack anyway, it unpacks all rounds but the newest, which NCCL is probably still sending.
  if (overlapping > 0) unpack_oldest(std::max(overlapping, pending_.size() - 1));
  return start + offset;
}

Pipeline::Round& Pipeline::begin_round(Scratch scratch, std::size_t count, DType wire, DType dtype) {
  std::byte* memory = reserve(scratch == Scratch::small ? small_ : large_, count * size_of(wire));
  if (spare_.empty()) spare_.emplace_back();
  Round& round = spare_.front();
  round.memory = {memory, count, wire};
  round.dtype = dtype;
  round.packing.clear();
  round.unpacking.clear();
  round.gathers.clear();
  return round;
}

void Pipeline::pack(const kernels::Transform& transform) {
  if (stream_.dry_run()) return;
  const Round& round = spare_.front();
  kernels_.copy(round.packing, round.dtype, round.memory.dtype, transform);
  wait_for_pack_stream();
}

void Pipeline::end_round() {
  if (!stream_.dry_run()) spare_.front().sent.record(stream_.view());
  pending_.splice(pending_.end(), spare_, spare_.begin());
}

void Pipeline::unpack_oldest(std::size_t rounds) {
  const auto last = std::next(pending_.begin(), static_cast<std::ptrdiff_t>(rounds));
  for (auto round = pending_.begin(); round != last; ++round) {
    for (const Call& gather : round->gathers) stream_.add(gather);
    if (stream_.dry_run()) continue;
    merged_.insert(merged_.end(), round->unpacking.begin(), round->unpacking.end());
    const auto next = std::next(round);
    if (next != last && next->dtype == round->dtype && next->memory.dtype == round->memory.dtype) continue;
    round->sent.make_stream_wait(pack_stream_.view());
    kernels_.copy(merged_, round->memory.dtype, round->dtype);
    merged_.clear();
  }
  spare_.splice(spare_.end(), pending_, pending_.begin(), last);
}

void Pipeline::drain() {
  if (pending_.empty()) return;
  // The older rounds are unpacked while the newest is on the wire.
  unpack_oldest(pending_.size() - 1);
  unpack_oldest(1);
  if (!stream_.dry_run()) wait_for_pack_stream();
  stream_.launch();
}

void Pipeline::wait_for_pack_stream() {
  event_.record(pack_stream_.view());
  event_.make_stream_wait(stream_.view());
}

}  // namespace gradsync::detail::nccl
