#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "comm/base/hash.hpp"
#include "comm/health/comparison.hpp"
#include "comm/nccl/comm_stream.hpp"

namespace gradsync::detail::nccl {

/// This bit tells the description of a message from the words that compare signatures.
inline constexpr std::uint64_t kDescribesMessage = std::uint64_t{1} << 63;

/// Checks on the GPU, without blocking the host, that all ranks issued the same operation and completed it. NCCL
/// detects neither: it compares nothing between ranks, and an aborted kernel passes stale data on and ends normally.
///
/// A check that fails writes the number of its operation's flight record to `Signals::mismatch`, for the watchdog.
class Checks {
 public:
  /// Allocates on the current device. `signals` points to a `kernels::Signals`.
  Checks(CommStream& stream, std::shared_ptr<void> signals)
      : stream_(stream),
        signals_(std::move(signals)),
        memory_(
            cuda::allocate_zeroed(sizeof(Memory) + (2 * stream.ranks() * sizeof(kernels::Words)), stream.context())) {}

  // If one of these two fails, its kernel blocks the stream, so that the mismatched operation never runs. Each is an
  // NCCL launch of its own, because NCCL reorders the calls within a group.

  /// Collective. Checks that all ranks have the same signature.
  void compare(const Signature& signature, const Label& label) {
    kernels::Words* words = &memory().words;
    const kernels::Words own = comparison_words(signature, stream_.context().rank);
    cuda::check(kernels::write_words(words, own, signals(), native()), "the comparison kernel");
    stream_.add({Call::Function::all_reduce, words, words, own.size(), ncclUint64, ncclMax});
    stream_.launch();
    cuda::check(kernels::hold_unless_equal({words, own, kComparedBits, label.record, signals()}, native()),
                "the comparison kernel");
  }

  /// Checks that the buffers for each peer have the same types and counts at both ends.
  void compare_messages(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> recvs, const Label& label) {
    const std::map<int, kernels::Words> sent = describe(sends, stream_.context().rank);
    const std::map<int, kernels::Words> expected = describe(recvs, std::nullopt);
    auto* outgoing = reinterpret_cast<kernels::Words*>(&memory() + 1);
    kernels::Words* incoming = outgoing + stream_.ranks();
    for (const auto& [peer, words] : sent) {
      cuda::check(kernels::write_words(outgoing + peer, words, signals(), native()), "the comparison kernel");
      stream_.add({Call::Function::send, outgoing + peer, nullptr, words.size(), ncclUint64, ncclSum, peer});
    }
    for (const auto& [peer, words] : expected) {
      stream_.add({Call::Function::recv, nullptr, incoming + peer, words.size(), ncclUint64, ncclSum, peer});
    }
    stream_.launch();
    for (const auto& [peer, words] : expected) {
      cuda::check(kernels::hold_unless_equal(
                      {.seen = incoming + peer, .expected = words, .id = label.record, .signals = signals()}, native()),
                  "the comparison kernel");
    }
    stream_.count_kernels(sent.size() + expected.size());
  }

  /// Collective. Ends a step by summing a token from each rank; see `op::StepToken`. A rank's token is a hash of
  /// `history` and of a counter on the device, or a wrong one if the rank has failed. A rank records its failure before
  /// it aborts, so the total is wrong everywhere if any rank passed on corrupted data or launched other collectives.
  void check_step(const op::StepToken& token, std::uint64_t history, const Label& label) {
    sum_tokens(history, token.skip_flag, token.norm, label);
    stream_.copy(token.gradients, DType::u8, {.only_if = token.skip_flag});
  }

  /// Collective. Runs after a user's collective, and fails unless all ranks were still healthy at its end.
  void confirm(const Label& label) { sum_tokens(0, &memory().skip, nullptr, label); }

 private:
  /// The layout of `memory_`, which is on the device. The host only takes the addresses of its members. The
  /// words of the messages to each rank follow it, and then those from each rank.
  struct Memory {
    kernels::Words words;
    kernels::StepToken token;
    /// The skip flag for `confirm`, which no optimiser reads.
    float skip;
  };

  /// Describes the buffers for each peer. Word 0 has a hash of their types and counts in `kComparedBits`, and their
  /// sender, which is the peer unless one is given. Word 1, for the error message, is total count << 8 | first type.
  static std::map<int, kernels::Words> describe(std::span<const PeerBuffer> messages, std::optional<int> sender) {
    std::map<int, kernels::Words> by_peer;
    for (const auto& [buffer, peer] : messages) {
      auto& [hash, summary] = by_peer[peer];
      if (buffer.count == 0) continue;
      hash = mix(hash, buffer.dtype, buffer.count);
      summary = (summary == 0 ? static_cast<std::uint64_t>(buffer.dtype) : summary) + (buffer.count << 8);
    }
    for (auto& [peer, words] : by_peer) {
      words[0] = kDescribesMessage | (words[0] & kComparedBits) | static_cast<std::uint64_t>(sender.value_or(peer));
    }
    return by_peer;
  }

  void sum_tokens(std::uint64_t history, float* skip, double* norm, const Label& label) {
    kernels::StepToken* token = &memory().token;
    const bool real = !stream_.dry_run();
    if (real) cuda::check(kernels::make_token(token, history, signals(), native()), "the token kernel");
    stream_.add({Call::Function::all_reduce, &token->total, &token->total, 1, ncclUint64});
    stream_.launch();
    if (!real) return;
    cuda::check(kernels::check_token({token, stream_.ranks(), skip, norm, label.record, signals()}, native()),
                "the token kernel");
  }

  [[nodiscard]] Memory& memory() const { return *static_cast<Memory*>(memory_.get()); }
  [[nodiscard]] kernels::Signals* signals() const { return static_cast<kernels::Signals*>(signals_.get()); }
  [[nodiscard]] cudaStream_t native() const { return cuda::native(stream_.view()); }

  CommStream& stream_;
  std::shared_ptr<void> signals_;
  std::shared_ptr<void> memory_;
};

/// Explains a failed check from this rank's knowledge alone. `seen` is `Signals::seen`.
inline Finding explain_mismatch(const Signature& signature, const kernels::Words& seen, int rank, int size) {
  if (signature.kind == Kind::token) {
    return {fmt::format("rank {} has skipped it, because another rank has failed or {}", rank, kOrderRule)};
  }
  if (is_collective(signature.kind) && (seen[0] & kDescribesMessage) == 0)
    return explain_comparison(signature, seen, rank, size);
  const std::uint64_t sender = signature.kind == Kind::recv ? static_cast<std::uint64_t>(signature.peer)
                                                            : seen[0] & ~(kDescribesMessage | kComparedBits);
  if (std::cmp_greater_equal(sender, size))
    return {
        fmt::format("rank {} issued {}, but another rank has failed or issued something else", rank, signature.text())};
  const auto peer = static_cast<int>(sender);
  const std::uint64_t count = seen[1] >> 8;
  const auto dtype = static_cast<DType>(seen[1]);
  std::string sent = dtype <= DType::i8 ? fmt::format("{} {} elements", count, name_of(dtype)) : "something else";
  if (count == 0) {
    sent = "no elements";
  } else if (count == signature.count && dtype == signature.dtype) {
    sent += " in other buffers";
  }
  const char* remark = signature.kind == Kind::recv ? "" : ", which is not what it receives from there";
  return {fmt::format("rank {} issued {}, but rank {} sent {}{}", rank, signature.text(), peer, sent, remark),
          {std::min(rank, peer), std::max(rank, peer)}};
}

}  // namespace gradsync::detail::nccl
