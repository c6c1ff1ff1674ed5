#pragma once

#include <list>

#include "cuda_kernels/quantization.hpp"
#include "reducer/reduction/dense_reduction.hpp"

namespace gradsync::detail {

/// The 8-bit wire, whose format is in cuda_kernels/quantization.hpp.
///
/// Each element has an *owner*, the rank that the `ShardMap` puts in charge of it. A rank codes a *message* for each
/// other owner, and the ranks exchange those. An owner decodes what it receives and sums it in rank order, together
/// with its own gradient as that is. Unless `sharded`, it then codes the sum and sends it to all, and uses the decoded
/// sum itself, so all ranks end with the same bits. The bits depend neither on the plan nor on the backend.
///
/// A large bucket takes several *rounds*, which bounds the scratch memory. Buckets of f64 are reduced densely.
class QuantizedReduction final : public BucketReduction {
 public:
  /// Collective. The first four arguments must outlive it. `round_bytes` limits all messages of a round together, and
  /// by default suits the device.
  QuantizedReduction(Backend& backend, const ParameterTable& table, const GradientStore& store,
                     const ReducerOptions& options, std::optional<std::size_t> round_bytes = {});

  void set_plan(const Plan& plan) override;
  Ticket launch(const BucketLaunch& bucket) override;
  std::vector<const Operation*> sample(const BucketLaunch& bucket) override;
  [[nodiscard]] std::size_t wire_bytes(std::size_t index) const override;

 private:
  /// Consecutive elements of one gradient that have one owner.
  struct Piece {
    /// The gradient's position in its bucket.
    std::size_t member = 0;
    Shard elements{};
    std::size_t offset_bytes = 0;
  };

  /// What one call of `LocalWork::recode` does.
  struct Stage {
    std::vector<kernels::CodedSpan> spans{};
    kernels::Recoding recoding{};
  };

  struct Round {
    /// For each owner, the pieces in its message.
    std::vector<std::vector<Piece>> pieces{};
    Stage encode{};
    Stage sum{};
    Stage decode{};
    /// They refer to the stages, so a round must not move.
    std::vector<Operation> operations{};
  };

  struct CodedBucket {
    std::vector<ParameterId> members{};
    /// This is empty if the bucket is reduced densely.
    std::list<Round> rounds{};
    std::size_t wire_bytes = 0;
  };

  /// Where one of the bucket's gradients is read and written in this step.
  struct Place {
    Buffer source;
    Buffer target;
  };

  void cut_into_rounds(CodedBucket& bucket) const;
  void describe_operations(Round& round, DType dtype) const;
  void find_places(const CodedBucket& bucket, const Copies& copies);
  void fill_in(Round& round, const CodedBucket& bucket, const BucketLaunch& launch) const;
  /// The scratch memory has a message for each owner, and then one from each rank.
  [[nodiscard]] std::byte* message_for(std::size_t owner) const {
    return static_cast<std::byte*>(scratch_.get()) + (owner * message_bytes_);
  }
  [[nodiscard]] std::byte* message_from(std::size_t rank) const { return message_for(ranks_ + rank); }

  Backend& backend_;
  const GradientStore& store_;
  const ReducerOptions& options_;
  std::size_t ranks_;
  std::size_t self_;
  /// The most that a message holds.
  std::size_t message_bytes_;
  std::shared_ptr<void> scratch_;
  DenseReduction dense_;
  std::vector<CodedBucket> buckets_;
  std::vector<Place> places_;
};

}  // namespace gradsync::detail
