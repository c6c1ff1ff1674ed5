#pragma once

#include <list>
#include <memory>
#include <vector>

#include "comm/nccl/comm_stream.hpp"
#include "comm/nccl/tuning.hpp"

namespace gradsync::detail::nccl {

/// Moves data through scratch memory in *rounds*: a kernel packs a round, NCCL sends it, and a kernel unpacks it.
///
/// Packing and unpacking have a stream of their own, so one round is packed while NCCL sends the one before. Rounds
/// take the scratch memory in turn, like a ring buffer. A round that has been sent stays *pending* until its memory is
/// needed or the pipeline is drained. One kernel then unpacks several, even of different buckets.
///
/// A round may end with allgathers of what it has unpacked. They join the next NCCL group, so all ranks must start the
/// same rounds and drain at the same points. One thread may use this at a time.
class Pipeline {
 public:
  enum class Scratch : std::uint8_t { small, large };

  struct Round {
    /// The part of the scratch memory that this round uses.
    Buffer memory{};
    /// The type of the data before packing and after unpacking.
    DType dtype = DType::u8;
    std::vector<Segment> packing{};
    std::vector<Segment> unpacking{};
    std::vector<Call> gathers{};
    cuda::Event sent{};
  };

  /// Uses the current device.
  Pipeline(CommStream& stream, const Tuning& tuning, int most_blocks, bool captured);

  [[nodiscard]] std::size_t size_bytes(Scratch scratch) const {
    return (scratch == Scratch::small ? small_ : large_).size_bytes;
  }
  [[nodiscard]] bool idle() const { return pack_stream_.idle(); }
  void forget_tables() { kernels_.forget_tables(); }

  /// The next round is packed after `event`, which the communication stream is made to wait for too.
  void wait_stream(const cuda::Event& event);
  /// Call this before an operation's first round. It runs `loads`, whose results the packing reads.
  void begin_operation(std::span<const Segment> loads, DType dtype);

  /// Starts a round of `count` elements of `wire`, for the caller to fill in.
  Round& begin_round(Scratch scratch, std::size_t count, DType wire, DType dtype);
  /// Packs the round that was begun last. The caller then launches its NCCL calls on the communication stream.
  void pack(const kernels::Transform& transform = {});
  void end_round();

  /// Finishes the pending rounds, and makes the communication stream wait for that.
  void drain();

  /// Runs `call` as if no round were pending, and drops those that it leaves.
  template <class Body>
  void without_pending(Body call) {
    std::list<Round> real;
    real.swap(pending_);
    call();
    spare_.splice(spare_.end(), pending_);
    pending_.swap(real);
  }

 private:
  struct Block {
    std::size_t size_bytes = 0;
    /// Allocated when first needed.
    std::shared_ptr<void> memory{};
  };

  std::byte* reserve(Block& block, std::size_t size_bytes);
  void unpack_oldest(std::size_t rounds);
  void wait_for_pack_stream();

  CommStream& stream_;
  cuda::OwnedStream pack_stream_;
  cuda::Kernels kernels_;
  cuda::Event event_;
  Block small_;
  Block large_;
  /// The rounds that have been sent but not unpacked, oldest first.
  std::list<Round> pending_;
  /// Unused rounds, kept to reuse their vectors and events. The first is the one being filled in.
  std::list<Round> spare_;
  std::vector<Segment> merged_;
};

}  // namespace gradsync::detail::nccl
