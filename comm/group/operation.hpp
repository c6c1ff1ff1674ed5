// Backends visit the variant of these operations, so a new one does not compile until each backend handles it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "comm/base/label.hpp"
#include "comm/base/shards.hpp"
#include "comm/device/local_work.hpp"
#include "comm/device/timing.hpp"
#include "comm/health/signature.hpp"

namespace gradsync::detail {

/// The copies that go with an operation. They are data and not operations of their own, so that NCCL can fuse them
/// with its packing, and shared memory can skip the zeros of unused gradients.
struct Copies {
  /// These are copied into the operation's buffers before it runs. A null source stands for zeros.
  std::vector<Segment> loads{};
  /// These are copied out of the buffers afterwards.
  std::vector<Segment> stores{};
  /// Whether the loads overwrite all the data in the buffers, as with staged storage. Each load then has a store, which
  /// may be empty, so a backend may scale while it loads, or go from loads to stores and bypass the buffers.
  bool loads_everything = false;
};

namespace op {

struct Reduction {
  /// The type of all buffers and copies.
  DType dtype = DType::f32;
  std::vector<Buffer> buffers{};
  Arithmetic arithmetic{};
  /// If not null, each rank's weight followed by their total, by which a mean divides unless it is 0. They are the
  /// `HostExchange::result` of an earlier operation, and so are read only when this one runs.
  const double* weights = nullptr;
  Copies copies{};
};

/// Reduces `buffers` in place.
struct Allreduce : Reduction {};

/// Each rank receives the reduction of its own part of `buffers[i]` in `outputs[i]`.
struct ReduceScatter : Reduction {
  Partition partition{};
  std::vector<Buffer> outputs{};
  /// If true, the outputs must be this rank's parts of the buffers, and the rest of the buffers is overwritten. If
  /// false, the buffers are only read, may have any types whatever `dtype` is, and have no `copies`.
  bool consumes_buffers = false;

  /// Calls `visit` with a reduce-scatter of the buffers of each type in turn.
  template <class Visit>
  void for_each_type(Visit visit) const {
    if (std::ranges::all_of(buffers, [&](const Buffer& buffer) { return buffer.dtype == dtype; })) return visit(*this);
    std::map<DType, ReduceScatter> parts;
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      ReduceScatter& part = parts[buffers[i].dtype];
      part.dtype = buffers[i].dtype;
      part.arithmetic = arithmetic;
      part.partition.rule = partition.rule;
      part.partition.select(partition, i);
      part.buffers.push_back(buffers[i]);
      part.outputs.push_back(outputs[i]);
    }
    for (const auto& [type, part] : parts) visit(part);
  }
};

/// Gives all ranks each other's parts of `buffers`, in place.
struct AllgatherShards {
  DType dtype = DType::f32;
  std::vector<Buffer> buffers{};
  Partition partition = Partition::shards();
  /// A hash of what the buffers are, so that ranks which gather different ones of equal sizes do not match.
  std::uint64_t contents = 0;
};

struct Allgather {
  std::vector<Buffer> inputs{};
  std::vector<Buffer> outputs{};
};

struct Alltoall {
  std::vector<Buffer> inputs{};
  std::vector<Buffer> outputs{};
};

struct Broadcast {
  std::vector<Buffer> buffers{};
  int root = 0;
};

struct Send {
  std::vector<Buffer> buffers{};
  int peer = 0;
};

struct Recv {
  std::vector<Buffer> buffers{};
  int peer = 0;
};

/// Sends and receives that all progress together. Buffers for the same peer match in order. It is either the caller's
/// `send_recv`, or one of the collectives of unequal counts in comm/group/exchanges.hpp.
struct Exchange {
  Signature signature{};
  std::vector<PeerBuffer> sends{};
  std::vector<PeerBuffer> recvs{};
  /// What a collective passes from this rank to itself. The count is in bytes.
  Segment own{};
};

/// Ranks compare the operation's label, so barriers for different purposes do not match.
struct Barrier {};

/// The Euclidean norm of all ranks' inputs together, which may differ in type and count from rank to rank. The result
/// is two f64: the norm, and 1 if it is not finite or else 0.
struct Norm {
  std::vector<Buffer> inputs{};
  bool deterministic = false;
  double* result = nullptr;
  /// A copy of the result in `Memory::control`. On the host it is the result itself.
  double* host_result = nullptr;
};

/// Ends a step on a backend that `needs_step_token`. It finds out whether all ranks are healthy, and have launched the
/// same collectives since the last token. If not, it sets `skip_flag` and the flag of `norm`, zeroes `gradients`, and
/// fails the group.
struct StepToken {
  float* skip_flag = nullptr;
  /// The result of a `Norm`, or null.
  double* norm = nullptr;
  /// The memory to zero if the check fails. The counts are in bytes.
  std::vector<Segment> gradients{};
};

/// Local work in queue order: the loads, then `run` if there is one, then the stores. `run` may be called on another
/// thread after `submit` has returned, so it must own what it uses.
struct Compute {
  DType dtype = DType::u8;
  Copies copies{};
  std::function<void(LocalWork&)> run{};
  /// This is set if `run` is the user's code, which may never return. Any thread may call it. The operation's deadline
  /// starts afresh whenever the number that it returns has changed.
  std::function<std::uint64_t()> progress{};
};

}  // namespace op

/// One validated request to a backend. A backend copies what it needs, so the caller may reuse it at once.
struct Operation {
  Label label{};
  /// All buffers of an operation are on this one device.
  Device device{};
  std::variant<op::Compute, op::Allreduce, op::ReduceScatter, op::AllgatherShards, op::Allgather, op::Alltoall,
               op::Broadcast, op::Send, op::Recv, op::Exchange, op::Barrier, op::Norm, op::StepToken>
      body{};
  /// If not null, the backend records here when the operation started and ended.
  std::shared_ptr<Timing> timing{};
  /// Whether the operation is being captured into a CUDA graph instead of running now.
  bool captured = false;
  /// Whether nothing reads its results before the step's token, so that the backend may put off unpacking them.
  /// Not even a later `op::Compute` may then read or write its buffers.
  bool until_token = false;
  /// Whether the user chose its buffers in a call of the API, so that nothing has compared them across ranks yet.
  bool from_user = false;
  /// Whether an earlier operation has recorded the start in `timing`, which then covers several operations.
  bool continues_timing = false;

  template <class Body>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Body>(body);
  }
  /// Returns null unless the body is an allreduce or a reduce-scatter.
  [[nodiscard]] const op::Reduction* reduction() const {
    if (const auto* allreduce = std::get_if<op::Allreduce>(&body)) return allreduce;
    return std::get_if<op::ReduceScatter>(&body);
  }
  op::Reduction* reduction() { return const_cast<op::Reduction*>(std::as_const(*this).reduction()); }
  /// Returns null unless the body is an allreduce, a reduce-scatter or `Compute`.
  [[nodiscard]] const Copies* copies() const {
    if (const auto* compute = std::get_if<op::Compute>(&body)) return &compute->copies;
    return reduction() != nullptr ? &reduction()->copies : nullptr;
  }
  Copies* copies() { return const_cast<Copies*>(std::as_const(*this).copies()); }
  [[nodiscard]] Signature signature() const;
};

/// Joins lambdas into one visitor.
template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

inline Signature Operation::signature() const {
  using enum Kind;
  return std::visit(
      Overloaded{
          [](const op::Allreduce& op) { return Signature::of("allreduce", collective, op.buffers, -1, op.arithmetic); },
          [](const op::ReduceScatter& op) {
            const std::vector<int>& owners = op.partition.owners;
            if (op.consumes_buffers || owners.empty()) {
              const char* what = op.consumes_buffers ? "reduce_scatter of shards" : "reduce_scatter";
              return Signature::of(what, collective, op.buffers, -1, op.arithmetic);
            }
            return Signature::of("reduce", collective, op.buffers, owners[0], op.arithmetic);
          },
          [](const op::AllgatherShards& op) {
            Signature signature = Signature::of("allgather of shards", overwriting, op.buffers);
            signature.digest = mix(signature.digest, op.contents);
            return signature;
          },
          [](const op::Allgather& op) { return Signature::of("allgather", overwriting, op.inputs); },
          [](const op::Alltoall& op) { return Signature::of("alltoall", collective, op.inputs); },
          [](const op::Broadcast& op) { return Signature::of("broadcast", overwriting, op.buffers, op.root); },
          [](const op::Send& op) { return Signature::of("send", send, op.buffers, op.peer); },
          [](const op::Recv& op) { return Signature::of("recv", recv, op.buffers, op.peer); },
          [](const op::Exchange& op) { return op.signature; },
          [&](const op::Barrier&) { return Signature::of(label.what); },
          // These have different buffers on each rank, so their signatures leave the buffers out.
          [](const op::Norm&) { return Signature::of("norm"); },
          [](const op::StepToken&) { return Signature::of("step token", token); },
          [](const op::Compute&) { return Signature::of("local work", local); },
      },
      body);
}

}  // namespace gradsync::detail
