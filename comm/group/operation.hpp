#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/process_group.hpp>

#include "comm/health/failure.hpp"
#include "cuda_kernels/segment.hpp"

namespace gradsync::detail {

using kernels::Segment;

/// Beside a group's own operations:
/// - `local` only loads and stores, in its place in the order. It involves no other rank.
/// - `reduce_shards` is an allreduce of which rank r needs only `Slice` r of each buffer.
/// - `gather_shards` gives all ranks that slice of rank r, in place.
/// - `norm` is the root of the sum of the squares of all ranks' inputs, which may differ in type and count. It and a
///   flag that it is not finite go to the output and the report, as two f64.
/// - `token` ends a step, and finds out whether all ranks have launched the same collectives since the last one and
///   none has failed. If not, it writes 1 to its first output, an f32 skip flag; flags the norm, if that is its second
///   output; makes its stores, of bytes; and fails the group.
/// - `digest` writes a 64-bit digest of each input to the report. It involves no other rank.
enum class Kind : std::uint8_t {
  allreduce,
  broadcast,
  allgather,
  reduce_scatter,
  alltoall,
  send,
  recv,
  barrier,
  reduce_shards,
  gather_shards,
  norm,
  token,
  local,
  digest
};

/// The most inputs of a `digest`.
inline constexpr std::size_t kMostDigests = 1024;

const char* name_of(Kind kind);
const char* name_of(ReduceOp op);

constexpr bool is_local(Kind kind) { return kind >= Kind::local; }
constexpr bool is_collective(Kind kind) { return kind != Kind::send && kind != Kind::recv && !is_local(kind); }

struct Arithmetic {
  ReduceOp op = ReduceOp::sum;
  double scale = 1;
  bool deterministic = false;
  /// What terms and results are rounded to on their way, if not their own type. One is f32 and the other has 16 bits.
  std::optional<DType> wire{};

  bool operator==(const Arithmetic&) const = default;
  [[nodiscard]] bool adds() const { return op == ReduceOp::sum || op == ReduceOp::mean; }
  [[nodiscard]] double divisor(int ranks) const { return op == ReduceOp::mean ? ranks : 1; }
};

/// When an operation ran. Valid once it has finished, and `Backend::read_timings` has been called.
struct Timing {
  std::atomic<Clock::time_point> started;
  std::atomic<Clock::time_point> done;
  /// The backend's own, if it times by events.
  std::shared_ptr<void> events;
};

/// One request to a backend, already validated. A backend copies what it needs, so the caller may reuse it.
struct Operation {  // NOLINT(clang-analyzer-optin.performance.Padding): few exist, so the order is for the reader
  Kind kind = Kind::local;
  Label label{};
  /// Of every buffer and segment. Under NCCL, segments may also refer to pinned host memory.
  Device device{};
  /// Of every segment, and of every buffer of an allreduce or of shards.
  DType dtype = DType::u8;

  /// Paired by position. In place (allreduce, broadcast, shards) there are only outputs; a send has only inputs.
  std::vector<Buffer> inputs{};
  std::vector<Buffer> outputs{};
  /// The root of a broadcast, or the other end of a send or recv.
  int peer = 0;
  Arithmetic arithmetic{};
  /// For a weighted allreduce: each rank's weight and then their total, which a mean divides by unless it is 0. They
  /// are read when the operation runs, from the memory that a `HostExchange` reduces.
  const double* weights = nullptr;

  /// Copied into the outputs before an allreduce, and out of them after it.
  std::vector<Segment> loads{};
  std::vector<Segment> stores{};
  /// Whether the loads fill all of the outputs that matters, so that scaling can ride along with them. There is
  /// then one store for each load, which may be empty, and a backend need not go through the outputs in between.
  bool loads_everything = false;

  std::shared_ptr<Timing> timing{};
  /// `Backend::Memory::control`.
  void* report = nullptr;
  /// It is recorded in the CUDA graph that the streams it follows are being captured into.
  bool captured = false;
  /// Nothing waits for it or reads its results before the step's token, so the backend may put off its last work.
  bool until_token = false;
};

constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }
/// The type in which sums of `dtype` are formed.
constexpr DType wide_type(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16 ? DType::f32 : dtype; }
constexpr std::size_t ceil_div(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit; }
constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return ceil_div(value, unit) * unit; }

inline std::byte* bytes_of(const Buffer& buffer) { return static_cast<std::byte*>(buffer.data); }
inline std::size_t size_bytes(const Buffer& buffer) { return buffer.count * size_of(buffer.dtype); }
/// `count` elements from number `begin` on. A null buffer stands for zeros, and so do its parts.
inline Buffer part_of(const Buffer& buffer, std::size_t begin, std::size_t count) {
  void* data = buffer.data == nullptr ? nullptr : bytes_of(buffer) + (begin * size_of(buffer.dtype));
  return {data, count, buffer.dtype, buffer.device};
}
inline Buffer as_bytes(const Buffer& buffer) { return {buffer.data, size_bytes(buffer), DType::u8, buffer.device}; }
std::size_t total_count(std::span<const Buffer> buffers);
/// "the host" or "CUDA device 1".
std::string describe(Device device);

/// Rejects a buffer whose pointer or size cannot be right. `what` begins the message.
void check_buffer(std::string_view what, const Buffer& buffer);

/// Buffers of one type, seen as a single array.
class Concatenation {
 public:
  explicit Concatenation(std::span<const Buffer> buffers) : buffers_(buffers) {}

  /// Calls `visit(piece, offset)` for each piece of the elements [begin, begin + count), where `offset` counts from
  /// `begin`. The search starts at the last piece visited, so going through nearby elements is cheap.
  template <class Visit>
  void for_each(std::size_t begin, std::size_t count, Visit visit) {
    for (std::size_t offset = 0; offset < count;) {
      const std::size_t at = begin + offset;
      while (at < start_) start_ -= buffers_[--index_].count;
      while (at >= start_ + buffers_[index_].count) start_ += buffers_[index_++].count;
      const Buffer& whole = buffers_[index_];
      const Buffer piece = part_of(whole, at - start_, std::min(count - offset, whole.count - (at - start_)));
      visit(piece, offset);
      offset += piece.count;
    }
  }

  /// Which buffer the piece being visited is from.
  [[nodiscard]] std::size_t current() const { return index_; }

 private:
  std::span<const Buffer> buffers_;
  std::size_t index_ = 0;
  std::size_t start_ = 0;
};

/// The part of `count` elements that falls to one of `owners`. Slices begin at multiples of 64 elements, so no two
/// owners of an aligned array share a cache line.
struct Slice {
  std::size_t begin = 0;
  std::size_t count = 0;

  static std::size_t stride(std::size_t count, std::size_t owners) { return round_up(ceil_div(count, owners), 64); }
  static Slice of(std::size_t count, std::size_t owners, std::size_t owner) {
    const std::size_t begin = std::min(count, owner * stride(count, owners));
    return {begin, std::min(stride(count, owners), count - begin)};
  }
  static Buffer of(const Buffer& buffer, std::size_t owners, std::size_t owner) {
    const Slice slice = of(buffer.count, owners, owner);
    return part_of(buffer, slice.begin, slice.count);
  }
};

}  // namespace gradsync::detail
